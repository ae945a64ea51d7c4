"""`train`: its checks of the arguments, and its loop over the rounds."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.aggregators.building import is_secure
from fedcontract.aggregators.mechanism import divisor_in
from fedcontract.data.client_data import ClientData
from fedcontract.data.matching import matched
from fedcontract.executors.context import ExecutionContext, NoiseKey
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.checkpoints import Checkpoints, state_types
from fedcontract.simulation.evaluation import Evaluation
from fedcontract.simulation.guarantees import Guarantee, takes_examples
from fedcontract.simulation.history import History
from fedcontract.simulation.ledgers import Ledger
from fedcontract.simulation.logs import Logs
from fedcontract.simulation.private_sampling import PrivateSampler
from fedcontract.simulation.rounds import Source, holds_examples, releases_reports
from fedcontract.simulation.run import Run
from fedcontract.simulation.sampling import Sampler
from fedcontract.simulation.settings.resuming import CHANGEABLE, checked_changes
from fedcontract.simulation.stopping import EarlyStopping
from fedcontract.simulation.storage import locked
from fedcontract.tracing.context import current_context
from fedcontract.types.source import explain, type_error

Callback = Callable[[History], bool | None]

_log = logging.getLogger("fedcontract")


def train(
    process: LearningProcess,
    client_data: ClientData | Mapping[str, Any],
    *,
    rounds: int,
    clients_per_round: int | Callable[[int], int] | None = None,
    seed: int = 0,
    checkpoint_dir: str | os.PathLike[str] | Checkpoints | None = None,
    checkpoint_every: int = 1,
    allow_changes: Collection[str] = (),
    batch_size: int | None = None,
    epochs: int = 1,
    shuffle: bool = True,
    sampling: str | Sequence[Sequence[str]] | Callable[[int], Sequence[str]] = "uniform",
    sampling_rate: float | None = None,
    dropout_rate: float = 0.0,
    raise_if_all_fail: bool = True,
    initial_state: Any = None,
    evaluation: LearningProcess | None = None,
    evaluation_data: ClientData | Mapping[str, Any] | None = None,
    central_evaluation: Callable[[Any], Mapping[str, Any]] | None = None,
    evaluate_every: int = 1,
    early_stopping: EarlyStopping | None = None,
    delta: float = 1e-5,
    max_epsilon: float | None = None,
    privacy_spent: Ledger | None = None,
    noise_key: NoiseKey | None = None,
    callbacks: Sequence[Callback] = (),
    on_start: Callable[[History], object] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> History:
    """Run a learning process until it has done `rounds` rounds, and return their history.

    With a `checkpoint_dir`, the same call carries on where an earlier one ended or was killed.
    A call with other settings is refused, unless `allow_changes` names the arguments that differ.
    `docs/guides/simulation.md` describes each argument.
    """
    context = current_context()
    if not isinstance(process, LearningProcess) or not isinstance(context, ExecutionContext):
        raise type_error(
            f"train runs a LearningProcess, outside any computation, but got {process!r:.100}.",
            "Build one with learning.algorithms, or with learning.templates.LearningProcess.",
        )
    _check(rounds >= 0, "rounds cannot be negative.")
    _check(
        min(checkpoint_every, evaluate_every) >= 1,
        "checkpoint_every and evaluate_every must be at least 1.",
    )
    _check(0 <= dropout_rate < 1, "dropout_rate must be at least 0 and below 1.")
    _check(
        evaluation_data is None or evaluation is not None,
        "evaluation_data needs an evaluation process.",
    )
    guarantee, on_examples = Guarantee.of(process), takes_examples(process)
    _check(
        not on_examples or (epochs == 1 and (batch_size is None or evaluation is not None)),
        "The process takes single examples, and draws its own batches from them. "
        "Leave out epochs, and give batch_size only for an evaluation.",
    )
    _check(
        (max_epsilon is None and privacy_spent is None) or guarantee.holds,
        guarantee.gap or "max_epsilon or privacy_spent is set, but the process adds no noise.",
    )
    if guarantee.gap:
        _log.warning("Epsilon is infinite. %s", guarantee.gap)
    if guarantee.noisy_sums and evaluation is not None:
        _log.warning("Epsilon does not cover the evaluation, whose metrics have no noise.")
    if process.privacy is not None and callable(sampling):
        _log.warning(
            "Epsilon takes the cohorts of your function as given. If one more client would change "
            "them, it does not hide who is in the population; with sampling_rate it does."
        )
    if process.withheld:
        _log.warning(
            "The history leaves out %s, which epsilon does not cover. To record that all the same, "
            "build the process with release_statistics=True.",
            ", ".join(process.withheld),
        )

    # A NumPy integer could not be written to a checkpoint's JSON.
    seed = operator.index(seed)
    if isinstance(clients_per_round, np.integer):
        clients_per_round = int(clients_per_round)
    source = Source(client_data, None if on_examples else batch_size, epochs, on_examples)
    is_deployed = source.server is not None
    _check(
        not (is_deployed and process.initialize_client and checkpoint_dir and checkpoint_every > 1),
        "Clients keep only their last few states, so on a server checkpoint_every must be 1.",
    )
    are_masked = is_deployed and is_secure(process)
    _check(
        not (are_masked and sampling == "uniform" and clients_per_round == 1),
        "A secure sum needs two clients, so with clients_per_round=1 every round would be empty.",
    )
    tested = client_data if evaluation_data is None else matched(evaluation_data, client_data)
    held_out = Source(tested, batch_size if batch_size and holds_examples(tested) else None)
    if on_examples and evaluation and tested is client_data and not is_deployed:
        _check(  # The evaluation would fail only when a round's privacy has been spent.
            held_out.batch_size is not None or takes_examples(evaluation),
            "The evaluation reads batches, but client_data has single examples. "
            "Pass batch_size if they are in arrays, and otherwise evaluation_data in batches.",
        )
    context = context.derive(seed=seed, noise_key=noise_key)
    make_sampler: Callable[..., Sampler] = Sampler
    if process.privacy is not None:
        keep_state = process.initialize_client is not None
        make_sampler = functools.partial(
            PrivateSampler,
            context=context,
            # States and reports show who took part. So does a network, to anyone who is on it.
            is_secret=not (keep_state or releases_reports(process) or is_deployed),
            keep_state=keep_state,
            are_masked=are_masked,
            raise_if_all_fail=raise_if_all_fail,
        )
    sampler = make_sampler(
        population=source.client_ids,
        scheme="poisson" if sampling_rate is not None and sampling == "uniform" else sampling,
        size=clients_per_round,
        rate=None if sampling_rate is None else float(sampling_rate),
        dropout_rate=dropout_rate,
        seed=seed,
        is_live=source.is_live,
        divisor=process.privacy.clients_per_round if process.privacy else divisor_in(process.next),
    )
    run = Run(
        process=process,
        guarantee=guarantee,
        source=source,
        sampler=sampler,
        context=context,
        evaluation=Evaluation(
            every=evaluate_every,
            process=evaluation,
            source=held_out,
            centrally=central_evaluation,
            raise_if_all_fail=raise_if_all_fail,
        ),
        rounds=rounds,
        shuffle=shuffle,
        raise_if_all_fail=raise_if_all_fail,
        early_stopping=early_stopping,
        delta=delta,
        max_epsilon=max_epsilon,
        allowed_changes=checked_changes(allow_changes, CHANGEABLE),
    )
    with contextlib.ExitStack() as stack:
        checkpoints = None
        if checkpoint_dir is not None:
            checkpoints = _checkpoints(process, checkpoint_dir)
            stack.enter_context(checkpoints.lock())
        if log_dir is not None:
            stack.enter_context(locked(Path(log_dir, "logs.lock")))
        run.start(checkpoints, initial_state, privacy_spent)
        history = run.history
        _tell_server(source, history, rounds, latest=evaluate_every)
        stack.callback(lambda: _tell_server(source, history, len(history)))  # However it ends.
        if on_start is not None:
            on_start(history)
        if len(history) > rounds > 0:
            _log.warning(
                "%s holds %d rounds already, so the result is that of round %d and not %d.",
                *(checkpoint_dir, len(history), len(history), rounds),
            )
        logs = None if log_dir is None else Logs(Path(log_dir), history)
        bar = stack.enter_context(_progress_bar(history, rounds, shown=progress))
        saved = len(history)
        while len(history) < rounds and history.stop_reason is None:
            run.take_roll()
            history.stop_reason = run.reason_to_stop()
            if history.stop_reason is not None:
                break
            if not run.advance():
                break
            if len(history) % checkpoint_every == 0:
                run.save()
                saved = len(history)
            if logs is not None:
                logs.add(history)
            _tell_server(source, history, rounds)
            bar.set_postfix(_headline(history), refresh=False)
            bar.update()
            answers = [callback(history) for callback in callbacks]
            if any(isinstance(answer, bool | np.bool_) and answer for answer in answers):
                history.stop_reason = "a callback asked to stop"
        if len(history) > saved:
            run.save()
        if source.server is not None:
            source.server.conclude(process, history)
    return history


def _tell_server(source: Source, history: History, target: int, latest: int = 1) -> None:
    """Give a server's status the count of rounds, and the metrics of the `latest` ones."""
    if source.server is not None:
        metrics = {name: x for done in history.rounds[-latest:] for name, x in done.metrics.items()}
        source.server.note_progress(len(history), target, metrics)


def _checkpoints(
    process: LearningProcess, folder: str | os.PathLike[str] | Checkpoints
) -> Checkpoints:
    """The checkpoints in a folder. A standing server brings its own kind."""
    if isinstance(folder, Checkpoints):
        return folder
    return Checkpoints(Path(folder), *state_types(process))


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(explain(problem))


def _progress_bar(history: History, total: int, *, shown: bool) -> Any:
    # In a notebook with no widgets the import warns, and then draws a bar of text, which will do.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm

    done = min(len(history), total)
    return tqdm(desc=history.device, initial=done, total=total, unit="round", disable=not shown)


def _headline(history: History) -> dict[str, float]:
    """The last round's losses, accuracies and epsilon."""
    return {
        name: value
        for name, value in history[-1].metrics.items()
        if isinstance(value, float) and name.endswith(("/loss", "accuracy", "epsilon"))
    }
