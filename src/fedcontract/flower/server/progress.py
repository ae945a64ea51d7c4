"""Whether a run has trained its model at all."""

from __future__ import annotations

import attrs

from fedcontract.flower.common.typing import Metrics, Parameters
from fedcontract.flower.failures import ClientFailure, error_of
from fedcontract.flower.server.cohorts import ResultsAndFailures
from fedcontract.flower.server.strategy import Strategy
from fedcontract.ir.failures import ComputationError
from fedcontract.simulation.history import Failure

Fitted = tuple[Parameters | None, Metrics, ResultsAndFailures]

_NO_FIT = "no client has a method named fit"
NOTHING_USABLE = "no client has a result that can be used"


@attrs.define
class Progress:
    """Tracks whether any round has trained the model.

    Until one has, `lost_round` holds the last round that did not, the reason, and who failed in it.
    """

    lost_round: tuple[int, str, list[ClientFailure]] | None = None
    _has_counted: bool = False

    def advance(self) -> None:
        """Note that a round has counted."""
        self._has_counted, self.lost_round = True, None

    def lose(self, server_round: int, reason: str, failures: list[ClientFailure]) -> None:
        """Note that a round has not counted."""
        if not self._has_counted:
            self.lost_round = server_round, reason, failures

    def resume(self, done: int, failures: list[Failure], *, is_first: bool) -> None:
        """Note a checkpoint's rounds, which are lost if all had refusals and none had an effect."""
        refusals = [x for x in map(ClientFailure, failures) if x.is_refusal]
        if is_first and len({x.record.round for x in refusals}) == done:
            self.lost_round = done, NOTHING_USABLE, [x for x in refusals if x.record.round == done]
        else:
            self.advance()

    def note_fit(self, server_round: int, strategy: Strategy, fitted: Fitted | None) -> None:
        """Note the result of `fit_round`. A custom strategy may keep the model on purpose."""
        parameters, _, (results, failures) = fitted or (None, {}, ([], []))
        named = [x for x in failures if isinstance(x, ClientFailure)]
        failed = {str(x.record.client_id) for x in named}
        number, reason = getattr(strategy, "_lost_round", (0, ""))
        is_used = parameters is not None
        usable = [x for x, result in results if result.num_examples or is_used]
        if failures and all(str(proxy.cid) in failed for proxy in usable):
            lacks_fit = not results and all(isinstance(x, tuple) for x in failures)
            reason = _NO_FIT if lacks_fit else NOTHING_USABLE
        elif is_used or number != server_round:
            if usable:
                self.advance()
            return
        self.lose(server_round, reason, named)

    def note_evaluation(self) -> None:
        """Note that clients gave a loss, which is enough if none of them has a `fit` method."""
        if self.lost_round and self.lost_round[1] == _NO_FIT:
            self.advance()

    def check(self) -> None:
        """Raise if rounds were lost, and none counted."""
        if self.lost_round is None:
            return
        number, reason, failures = self.lost_round
        problem = f"No round has changed the model. In round {number}, {reason}."
        if not failures:
            raise ComputationError(problem)
        raise error_of(failures, problem)
