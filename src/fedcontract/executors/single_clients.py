"""Running a contract for one client at a time, for a caller that takes results as they come."""

from __future__ import annotations

import abc
from collections.abc import Callable

import attrs

from fedcontract.compiler.plan import ClientStage
from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.stages import StageResult, StageWork

# Runs the work of one client, and ends its worker as soon as the second argument returns true.
ClientRunner = Callable[[StageWork, Callable[[], bool]], StageResult]


class RunsSingleClients(abc.ABC):
    """An executor that lends a worker to each thread that has a client to run."""

    @property
    @abc.abstractmethod
    def is_on_this_machine(self) -> bool:
        """Whether every worker can read this machine's files."""

    @abc.abstractmethod
    def worker_count(self) -> int:
        """How many clients can run at once now."""

    @abc.abstractmethod
    def client_runner(self, stage: ClientStage) -> ClientRunner:
        """A runner of the stage, with the values that its functions' variables have now.

        All its calls must have the same broadcasts. One whose worker dies raises `WorkerDied`, and
        one that is cancelled raises `CancelledError`.
        """


@attrs.frozen(eq=False)
class OneClientExecutor(CompilingExecutor):
    """Walks a plan in this thread, and gives its only stage to a `ClientRunner`."""

    _runner: ClientRunner
    _cancelled: Callable[[], bool]

    def run_stage(self, work: StageWork) -> StageResult:
        return self._runner(work, self._cancelled)
