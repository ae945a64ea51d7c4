"""A site under a budget is killed at random moments, while two studies ask it for all they can get.

Each study has a server here, and a `fedcontract client` process on the site's one work folder. The
log is rotated after each kill. In the end, the answers that the servers have received are put to
`dp-accounting` directly, so the verdict does not rest on the site's own ledger.
"""

import argparse
import contextlib
import logging
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dp_accounting
import numpy as np

import fedcontract as fc

MAX_EPSILON, DELTA = 2.0, 1e-6
ANSWERS_FOR_EACH_KILL = 12
WORK = "fedcontract-client-site"
ROWS = fc.FederatedType(fc.SequenceType({"age": np.float64}), fc.CLIENTS)


def contract_of(stages, sampling_rate, noise_multiplier):
    """A contract with one noisy sum in each stage, so that each answer stands for one."""
    mechanism = {"clip": 1.0, "noise_multiplier": noise_multiplier, "sampling_rate": sampling_rate}

    def on_client(rows, before):
        return fc.sequence_record_sum(rows, lambda row: row.age - before, **mechanism)

    @fc.federated_computation(ROWS)
    def study(rows):
        total = fc.federated_value(np.float64(0), fc.SERVER)
        for _ in range(stages):
            sums = fc.federated_map(on_client, (rows, fc.federated_broadcast(total)))
            total = fc.federated_sum(sums)
        return total

    return study


class Study:
    """A server that calls its contract again and again, until the site refuses."""

    def __init__(self, server, stages, event):
        self.server, self.event, self.contract = server, event, contract_of(stages, *event)
        self.is_refused, self.kills = False, 0

    @property
    def answers(self):
        return sum(client.answers for client in self.server.status().clients)

    def ask(self, over):
        while not (over.is_set() or self.is_refused):
            if "site" not in self.server.clients:
                time.sleep(0.01)
                continue
            try:
                self.contract(self.server.clients.of(["site"]))
            except fc.deploy.QuorumError as error:
                self.is_refused = "rule max_epsilon" in str(error)

    def kill(self, folder, kills, moments):
        """Start the site's process this often, and kill it at any moment of its next few rounds."""
        command = [sys.executable, "-m", "fedcontract", "client", self.server.address, "--insecure"]
        command += ["--id", "site", "--data", "rows.npz", "--policy", "policy.toml"]
        while self.kills < kills and not self.is_refused:
            with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
                try:
                    self._wait_for_an_answer(process)
                    # The pace depends on the machine, so it is measured. It may also change.
                    pause = self._wait_for_an_answer(process) * moments.uniform(0, 3)
                    ends_at, most = time.monotonic() + pause, self.answers + 4
                    while (left := ends_at - time.monotonic()) > 0 and self.answers < most:
                        time.sleep(min(left, 0.002))
                finally:
                    process.kill()
            self.kills += not self.is_refused
            with contextlib.suppress(OSError):  # The other study may have rotated it just now.
                (folder / WORK / "log.jsonl").replace(folder / WORK / "log.jsonl.1")

    def _wait_for_an_answer(self, process):
        before, start = self.answers, time.monotonic()
        while self.answers == before and not self.is_refused:
            if process.poll() is not None:
                raise RuntimeError(f"The site ended with status {process.returncode}.")
            time.sleep(0.002)
        return time.monotonic() - start


def epsilon_of(counts):
    accountant = dp_accounting.rdp.RdpAccountant()
    for (rate, noise), count in counts.items():
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(event, count)
    return accountant.get_epsilon(DELTA)


def run(folder, kills, seed):
    """The kills made, the answers received by kind, and the status that the site's ledger gives."""
    np.savez(folder / "rows.npz", age=np.full(100, 50.0))
    (folder / "policy.toml").write_text(f"max_epsilon = {MAX_EPSILON}\ndelta = {DELTA}\n")
    policy = fc.audit.Policy.from_toml(folder / "policy.toml")
    noise = 2.4 * (ANSWERS_FOR_EACH_KILL * kills) ** 0.5  # The budget lasts for so many answers.
    with contextlib.ExitStack() as stack:
        threads, over = stack.enter_context(ThreadPoolExecutor(4)), threading.Event()
        servers = [fc.deploy.Server("127.0.0.1:0", insecure=True, grace=0) for _ in range(2)]
        first, second = map(stack.enter_context, servers)
        stack.callback(over.set)
        studies = Study(first, 1, (1.0, noise)), Study(second, 2, (0.5, noise / 2))
        asking = [threads.submit(study.ask, over) for study in studies]
        killing = [
            threads.submit(study.kill, folder, kills // 2, random.Random(2 * seed + number))
            for number, study in enumerate(studies)
        ]
        for each in killing:
            each.result()
        # The site then stays up, until both studies have used up what is left.
        own = {"client_id": "site", "policy": policy, "work_dir": folder / WORK, "stop": over}
        for study in studies:
            address, data = study.server.address, folder / "rows.npz"
            threads.submit(fc.deploy.run_client, address, data, insecure=True, **own)
        for each in asking:
            each.result(timeout=600)
        received = {study.event: study.answers for study in studies}
    status = fc.deploy.budget_status(folder / WORK, policy)
    return sum(study.kills for study in studies), received, status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        kills, received, status = run(Path(folder), options.kills, options.seed)
    epsilon = epsilon_of(received)
    print(f"Kills before the budget ran out: {kills}")
    print(f"Noisy sums received: {list(received.values())}, for an epsilon of {epsilon:.4f}")
    charged = [status.noisy_sums[event] for event in received]
    print(f"Noisy sums in the ledger: {charged}, for an epsilon of {status.epsilon:.4f}")
    print(f"Budget: {MAX_EPSILON} at a delta of {DELTA}")
    sys.exit(0 if epsilon <= status.epsilon <= MAX_EPSILON else "The site has overspent.")


if __name__ == "__main__":
    main()
