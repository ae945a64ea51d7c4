"""Whether a run has trained its model at all."""

from __future__ import annotations

from typing import Any

import attrs

from fedcontract.flower.common.typing import Metrics, Parameters
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.server.strategy import Strategy
from fedcontract.ir.failures import ClientError, ComputationError
from fedcontract.simulation.history import Failure

ResultsAndFailures = tuple[list[Any], list[Any]]
Fitted = tuple[Parameters | None, Metrics, ResultsAndFailures]

_NO_FIT = "no client has a method named fit"
_NOTHING_USABLE = "no client has a result that can be used"


@attrs.define
class Progress:
    """Until a round counts, `setback` has the last one that was lost, why, and who failed in it."""

    setback: tuple[int, str, list[ClientFailure]] | None = None
    _has_counted: bool = False

    def advance(self) -> None:
        """Note that the run has something to show."""
        self._has_counted, self.setback = True, None

    def resume(self, done: int, failures: list[Failure], *, is_first: bool) -> None:
        """Note a checkpoint's rounds. They were lost if each had refusals and none had effect."""
        refusals = [x for x in map(ClientFailure, failures) if x.is_refusal]
        if is_first and len({x.record.round for x in refusals}) == done:
            self.setback = done, _NOTHING_USABLE, [x for x in refusals if x.record.round == done]
        else:
            self.advance()

    def note_fit(self, server_round: int, strategy: Strategy, fitted: Fitted | None) -> None:
        """Note what `fit_round` gave. A strategy of the user's own may mean to keep the model."""
        parameters, _, (results, failures) = fitted or (None, {}, ([], []))
        named = [x for x in failures if isinstance(x, ClientFailure)]
        failed = {str(x.record.client_id) for x in named}
        number, reason = getattr(strategy, "_setback", (0, ""))
        is_used = parameters is not None
        usable = [x for x, result in results if result.num_examples or is_used]
        if failures and all(str(proxy.cid) in failed for proxy in usable):
            lacks_fit = not results and all(isinstance(x, tuple) for x in failures)
            reason = _NO_FIT if lacks_fit else _NOTHING_USABLE
        elif is_used or number != server_round:
            if usable:
                self.advance()
            return
        if not self._has_counted:
            self.setback = server_round, reason, named

    def note_evaluation(self) -> None:
        """Note that clients gave a loss. If they cannot train, that is all that the run is for."""
        if self.setback and self.setback[1] == _NO_FIT:
            self.advance()

    def check(self) -> None:
        """Raise if rounds were lost, and none counted."""
        if self.setback is None:
            return
        number, reason, failures = self.setback
        problem = f"No round has changed the model. In round {number}, {reason}."
        if not failures:
            raise ComputationError(problem)
        error = ClientError([(x.record.client_id, x) for x in failures])
        error.args = (f"{problem} {error}",)
        raise error
