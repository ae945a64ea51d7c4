"""The loop of rounds."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedcontract.flower.blobs import blocks_of
from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.parameter import TENSOR_TYPE
from fedcontract.flower.common.typing import (
    Code,
    FitRes,
    GetParametersIns,
    Metrics,
    Parameters,
    ReconnectIns,
)
from fedcontract.flower.failures import ClientFailure, error_of
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.server.checkpoints import RunCheckpoints
from fedcontract.flower.server.client_manager import ClientManager, SimpleClientManager
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.server.cohorts import (
    Instructions,
    ResultsAndFailures,
    call_clients,
    fleet_of,
)
from fedcontract.flower.server.history import History
from fedcontract.flower.server.progress import Fitted, Progress
from fedcontract.flower.server.server_config import ServerConfig
from fedcontract.flower.server.strategy import FedAvg, Strategy


class Server:
    """Runs a strategy on the clients of a manager. The model is in `parameters`."""

    # `run` sets these, since `fit` keeps the signature that subclasses override.
    _config = ServerConfig()
    _fleet: Fleet | None = None
    _checkpoints: RunCheckpoints | None = None

    @functools.cached_property
    def _progress(self) -> Progress:
        return Progress()

    def __init__(self, *, client_manager: ClientManager, strategy: Strategy | None = None) -> None:
        self._client_manager = client_manager
        self.parameters = Parameters([], TENSOR_TYPE)
        self.strategy: Strategy = FedAvg() if strategy is None else strategy
        self.max_workers: int | None = None

    def set_max_workers(self, max_workers: int | None) -> None:
        """Set the number of threads that call custom `ClientProxy` objects."""
        self.max_workers = max_workers

    def set_strategy(self, strategy: Strategy) -> None:
        """Replace the strategy."""
        self.strategy = strategy

    def client_manager(self) -> ClientManager:
        """The manager of its clients."""
        return self._client_manager

    def fit(self, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        """Run the rounds. Returns their history, and the seconds that they took."""
        self._progress = Progress()
        with self._checkpointing(num_rounds):
            done, history = self._begin(timeout)
            started = time.perf_counter()
            for number in range(done + 1, num_rounds + 1):
                self._run_round(number, timeout, history)
                # A checkpoint of an untrained model would let the next run end as if all were well.
                if self._checkpoints is not None and not self._is_stuck():
                    self._checkpoints.save(number, self.parameters, history)
                losses = _losses(history, number)
                logger.info("Round %d of %d is over.%s", number, num_rounds, losses)
        self._check_trained()
        return history, time.perf_counter() - started

    def fit_round(self, server_round: int, timeout: float | None) -> Fitted | None:
        """Train and aggregate once. Returns None if no client was sampled."""
        strategy: Any = self.strategy
        instructions = strategy.configure_fit(server_round, self.parameters, self._client_manager)
        if not instructions:
            logger.warning("Round %d keeps the old model: no client was sampled.", server_round)
            return None
        self._note_config("fit", server_round, instructions)
        if self._may_fold(instructions):
            fitted = self._fit_and_fold(instructions, server_round, timeout)
        else:
            results, failures = fit_clients(instructions, self.max_workers, timeout, server_round)
            self._check_some_answered(results, failures)
            parameters, metrics = strategy.aggregate_fit(server_round, results, failures)
            fitted = parameters, metrics, (results, failures)
        self._progress.note_fit(server_round, strategy, fitted)
        return fitted

    def evaluate_round(
        self, server_round: int, timeout: float | None
    ) -> tuple[float | None, Metrics, ResultsAndFailures] | None:
        """Evaluate on the clients once. Returns None if no client was sampled."""
        strategy, manager = self.strategy, self._client_manager
        instructions = strategy.configure_evaluate(server_round, self.parameters, manager)
        if not instructions:
            return None
        self._note_config("evaluate", server_round, instructions)
        results, failures = evaluate_clients(instructions, self.max_workers, timeout, server_round)
        self._check_some_answered(results, failures)
        loss, metrics = strategy.aggregate_evaluate(server_round, results, failures)
        if results:
            self._progress.note_evaluation()
        return loss, metrics, (results, failures)

    def disconnect_all_clients(self, timeout: float | None) -> None:
        """Tell every client that the run is over."""
        for proxy in list(self._client_manager.all().values()):
            proxy.reconnect(ReconnectIns(None), timeout=timeout, group_id=None)

    @contextlib.contextmanager
    def _checkpointing(self, num_rounds: int) -> Iterator[None]:
        if (folder := self._config.checkpoint_dir) is not None:
            self._checkpoints = RunCheckpoints(Path(folder), self.strategy, self._fleet, num_rounds)
        try:
            with self._checkpoints.files.lock() if self._checkpoints else contextlib.nullcontext():
                yield
        finally:
            self._checkpoints = None

    def _note_config(self, method: str, server_round: int, instructions: Instructions) -> None:
        if self._checkpoints is not None:
            self._checkpoints.settings.note(method, server_round, instructions[0][1].config)

    def _begin(self, timeout: float | None) -> tuple[int, History]:
        """Set the model to start from. Returns the number of rounds done, and their history."""
        if self._checkpoints and (saved := self._checkpoints.resume(self._config.allow_changes)):
            done, self.parameters, history = saved
            logger.info("Carrying on after round %d.", done)
            is_first = _is_same(getattr(self.strategy, "initial_parameters", None), self.parameters)
            self._progress.resume(done, history.failures, is_first=is_first)
            return done, history
        self.parameters, history = self._get_initial_parameters(0, timeout), History()
        self._evaluate_centrally(0, history)
        return 0, history

    def _get_initial_parameters(self, server_round: int, timeout: float | None) -> Parameters:
        if (given := self.strategy.initialize_parameters(self._client_manager)) is not None:
            return given
        proxy = self._client_manager.sample(1)[0]
        result = proxy.get_parameters(GetParametersIns({}), timeout=timeout, group_id=server_round)
        if result.status.code is not Code.OK:
            logger.warning("The first model is empty. %s", result.status.message)
        return result.parameters

    def _run_round(self, number: int, timeout: float | None, history: History) -> None:
        fitted = self.fit_round(server_round=number, timeout=timeout)
        self._progress.note_fit(number, self.strategy, fitted)  # A subclass may have its own.
        if fitted:
            parameters, metrics, (_, failures) = fitted
            if parameters is not None:
                self.parameters = parameters
            history.add_metrics_distributed_fit(number, metrics)
            history.failures += [x.record for x in failures if isinstance(x, ClientFailure)]
        self._evaluate_centrally(number, history)
        if evaluated := self.evaluate_round(server_round=number, timeout=timeout):
            loss, metrics, (_, failures) = evaluated
            if loss is not None:
                history.add_loss_distributed(number, loss)
                history.add_metrics_distributed(number, metrics)
            history.failures += [x.record for x in failures if isinstance(x, ClientFailure)]

    def _evaluate_centrally(self, number: int, history: History) -> None:
        if (evaluated := self.strategy.evaluate(number, parameters=self.parameters)) is not None:
            history.add_loss_centralized(number, evaluated[0])
            history.add_metrics_centralized(number, evaluated[1])

    def _may_fold(self, instructions: Instructions) -> bool:
        """Whether no code of the user's can see the clients' models, so that none need be kept."""
        is_plain = type(self) is Server and fleet_of(instructions) is not None
        return is_plain and isinstance(self.strategy, FedAvg) and self.strategy._takes_a_stream()

    def _fit_and_fold(
        self, instructions: Instructions, number: int, timeout: float | None
    ) -> Fitted:
        strategy: Any = self.strategy
        pool = strategy._new_pool()

        def fold(proxy: ClientProxy, result: FitRes) -> None:
            read = functools.partial(strategy._read_model, result.parameters)
            pool.add((proxy, result), result.num_examples, read)
            result.parameters = Parameters([], TENSOR_TYPE)

        results, failures = call_clients("fit", instructions, number, timeout, None, fold)
        self._check_some_answered(results, failures)
        parameters, metrics = strategy._finish_round(number, pool, results, failures)
        return parameters, metrics, (results, failures)

    def _is_stuck(self) -> bool:
        return self._config.stop_if_all_fail and self._progress.lost_round is not None

    def _check_trained(self) -> None:
        if self._is_stuck():
            self._progress.check()

    def _check_some_answered(self, results: list[Any], failures: list[Any]) -> None:
        crashes = [x for x in failures if isinstance(x, ClientFailure) and not x.is_refusal]
        if self._config.stop_if_all_fail and not results and len(crashes) == len(failures):
            raise error_of(crashes)


def fit_clients(
    client_instructions: Instructions, max_workers: int | None, timeout: float | None, group_id: int
) -> ResultsAndFailures:
    """Call `fit` on clients and return results and failures, for a subclass of `Server`."""
    return call_clients("fit", client_instructions, group_id, timeout, max_workers)


def evaluate_clients(
    client_instructions: Instructions, max_workers: int | None, timeout: float | None, group_id: int
) -> ResultsAndFailures:
    """Call `evaluate` on clients and return results and failures, for a subclass of `Server`."""
    return call_clients("evaluate", client_instructions, group_id, timeout, max_workers)


def assemble(
    server: Server | None,
    config: ServerConfig | None,
    strategy: Strategy | None,
    client_manager: ClientManager | None,
) -> tuple[Server, ServerConfig]:
    """The server and the settings that an entry point's arguments describe."""
    if not isinstance(config, ServerConfig | None):
        raise TypeError(f"Expected a ServerConfig as config but got {type(config).__name__}.")
    if server is None:
        manager = SimpleClientManager() if client_manager is None else client_manager
        server = Server(client_manager=manager, strategy=strategy)
    elif strategy is not None and strategy is not server.strategy:
        logger.warning("The strategy is not used, because the server has its own.")
    return server, config or ServerConfig()


def run(server: Server, config: ServerConfig, fleet: Fleet) -> History:
    """Run a server on a fleet's clients, from the first round to the last."""
    server._config, server._fleet, server._progress = config, fleet, Progress()
    result: Any = server.fit(num_rounds=config.num_rounds, timeout=config.round_timeout)
    # Before Flower 1.8, `fit` gave the history alone, and subclasses of that time still do.
    history: History = result if isinstance(result, History) else result[0]
    server._check_trained()  # A subclass may have a `fit` of its own.
    server.disconnect_all_clients(timeout=config.round_timeout)
    logger.info("The run is over.\n%s", history)
    return history


def _is_same(first: object, second: Parameters) -> bool:
    """Like `==`, but a model that lies in a file stays there."""
    if not isinstance(first, Parameters) or [*map(len, first.blobs)] != [*map(len, second.blobs)]:
        return False
    pairs = zip(first.blobs, second.blobs, strict=True)
    return all(all(map(bytes.__eq__, blocks_of(own), blocks_of(other))) for own, other in pairs)


def _losses(history: History, number: int) -> str:
    series = {"the server": history.losses_centralized, "the clients": history.losses_distributed}
    return "".join(
        f" Loss at {where}: {losses[-1][1]}."
        for where, losses in series.items()
        if losses and losses[-1][0] == number
    )
