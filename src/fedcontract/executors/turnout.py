"""The one place that leaves failed clients out of a call, in a simulation and in a deployment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, TypeVar

import attrs

from fedcontract.executors.interface import Invocation
from fedcontract.executors.remote import (
    LoneClientError,
    PrivateRoundError,
    QuorumError,
    Revoked,
    rule_of,
)
from fedcontract.executors.terms import Terms
from fedcontract.ir.failures import ClientError

T = TypeVar("T")

_NO_PRIVATE_RESULT = (
    "The private run cannot go on: one client could then decide whether others count, "
    "and so move the result by more than its epsilon allows for."
)


class _StartAgain(Exception):
    """The attempt under way is dropped, and the clients that are left make a new one."""


class Turnout:
    """Which clients of a call are left, and what becomes of the call when more of them fail.

    Every aggregate of a result covers the same clients. So a call simply goes on if no aggregate
    has counted the failed client yet, and starts again without that client if one has. It ends in
    an error where the `terms` allow neither.

    The walk of the plan reports its progress in `has_counted` and `follows_an_aggregate`. A
    deployment also sets `absent`, `is_secure` and `could_be_subtracted`. `before_repeat` is called
    before the call starts again, and may end it by raising.
    """

    def __init__(
        self, invited: Sequence[str], terms: Terms, before_repeat: Callable[[], None] = lambda: None
    ) -> None:
        self.terms, self.left, self.before_repeat = terms, invited, before_repeat
        # The clients that a call on a whole roster should cover, but that are not connected.
        self.absent: Mapping[str, Exception] = {}
        # Whether the call has a sum whose terms are masked.
        self.is_secure = False
        # Whether the call adds noise or has unmasked a sum, which a second attempt would undo.
        self.could_be_subtracted = False
        # Whether a value at the server covers all the clients that are left.
        self.has_counted = False
        # Whether a stage has ended, so that a client may fail because of the others' values.
        self.follows_an_aggregate = False
        self._invited = invited
        self._failures: dict[str, Exception] = {}

    @property
    def failures(self) -> dict[str, Exception]:
        """The error of each failed client in the order of the cohort, and then of the absent."""
        failed = {x: self._failures[x] for x in self._invited if x in self._failures}
        return {**failed, **self.absent}

    def run(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which runs the clients in `left`, until it gives a result.

        In a round, a `ClientError` also leads to a new attempt. It comes from an argument that does
        not fit, or from an executor that does not walk the plan and so cannot go on by itself.
        """
        while True:
            try:
                self._check_min_cohort()
                return attempt()
            except _StartAgain:
                pass
            except QuorumError:
                raise
            except ClientError as error:
                if not self.terms.is_round or error.failures.keys().isdisjoint(self.left):
                    raise
                self.follows_an_aggregate |= error.follows_an_aggregate
                self._record(error.failures)
                self._check(error.failures)
            finally:
                self.has_counted = self.follows_an_aggregate = False

    def leave_out(self, failures: Mapping[str, Exception]) -> None:
        """Take these clients out of the call. It returns only if the attempt can go on."""
        self._record(failures)
        self._check(failures)
        if failures and self.has_counted:
            self.start_again()

    def start_again(self) -> NoReturn:
        """Drop the attempt under way, so that `run` makes a new one."""
        self.before_repeat()
        raise _StartAgain

    def check_secure_cohort(self, fewest: int) -> None:
        """Refuse to begin a secure sum with too few clients to hide each one's term."""
        if self.is_secure and len(self.left) < fewest:
            reason = f"This secure sum needs {fewest} clients, and has {len(self.left)}."
            self._fail(reason, QuorumError if self._failures else LoneClientError)

    def break_off(self, reason: str, failures: Mapping[str, Exception] | None = None) -> NoReturn:
        """End the call, although clients that did their part then lose it because of others."""
        self._record(failures or {})
        if self.terms.is_private:
            self._fail(f"{reason} {_NO_PRIVATE_RESULT}", PrivateRoundError)
        self._fail(reason)

    def _record(self, failures: Mapping[str, Exception]) -> None:
        self._failures |= failures
        self.left = [client for client in self.left if client not in failures]

    def _check(self, failures: Mapping[str, Exception]) -> None:
        """Raise unless the call may still have a result after these failures."""
        if self.terms.is_simulated and not self.terms.is_round:
            error = ClientError(list(failures.items()))
            error.follows_an_aggregate = self.follows_an_aggregate
            raise error
        if failures and self.follows_an_aggregate and self.could_be_subtracted:
            self.break_off(
                "A client dropped out between two stages. The call does not start again, since "
                "two noisy or secure sums over nearly the same clients could be subtracted."
            )
        if self.terms.is_private and (cause := self._caused_by_others(failures)):
            self.break_off(cause)
        invited = len(self._invited) + len(self.absent)
        if self.terms.is_round:  # A revoked client does not count towards a round's quorum.
            invited -= sum(isinstance(x.__cause__, Revoked) for x in self._failures.values())
        if reason := self.terms.shortfall(len(self.left), invited):
            self._fail(reason)
        self._check_min_cohort()

    def _check_min_cohort(self) -> None:
        left, fewest = len(self.left), self.terms.min_cohort
        # A secure sum refuses a lone client by itself, in a way that a private run accounts for.
        if 0 < left < fewest and not (self.is_secure and left == 1):
            self.break_off(
                f"The server's min_cohort is {fewest}, and the result would cover only {left}."
            )

    def _caused_by_others(self, failures: Mapping[str, Exception]) -> str | None:
        """How other clients may have brought about one of these failures, if they may have."""
        for rule in map(rule_of, failures.values()):
            # A secure sum that starts again uses up another round at each client that is left.
            is_used_up = rule in ("max_rounds", "max_epsilon")
            if rule == "min_cohort" or (is_used_up and self.is_secure):
                return f"A client refuses by {rule}, which other clients can bring about."
            # How often a site was drawn depends on who took its place in earlier rounds.
            if is_used_up and self.terms.has_fixed_size:
                return f"A site has used up its {rule}, in cohorts of a fixed size."
        if failures and self.follows_an_aggregate:
            return "A client failed after it was sent an aggregate of the others' values."
        return None

    def _fail(self, reason: str, kind: type[QuorumError] = QuorumError) -> NoReturn:
        raise kind(list(self.failures.items()), reason)


class KeepsTurnout:
    """Marks an executor that takes a `RoundInvocation`, and leaves failed clients out by itself."""


@attrs.frozen(eq=False)
class RoundInvocation(Invocation):
    """A call that is a round of `train`, whose failed clients are recorded in the `turnout`."""

    turnout: Turnout
