"""The privacy that a private run has spent, and its budget."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from fedcontract.executors.remote import QuorumError, rule_of
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.simulation.checkpoints import Checkpoints
from fedcontract.simulation.provenance import Provenance


class OverBudgetError(Exception):
    """A round would have to start again, and the budget has no room for that."""


def spent_budget(error: OverBudgetError | QuorumError, number: int) -> str | None:
    """The reason to end a run with its history, if a round failed for lack of a budget.

    A model that the sites have spent their budgets on cannot be trained a second time.
    """
    if isinstance(error, OverBudgetError):
        return f"round {number} had to start again, but {error}"
    sites = [site for site, x in error.failures.items() if rule_of(x) == "max_epsilon"]
    return f"round {number} would pass the budget of {sites}" if sites and number > 1 else None


@attrs.frozen(kw_only=True, eq=False)
class Accounts:
    """A run's accountant, and the record of what each of its states has cost.

    `count` enters the round with a given number in an accountant. The `journal` is where a round is
    noted before it runs.
    """

    accountant: PrivacyAccountant
    provenance: Provenance
    count: Callable[[PrivacyAccountant, int], None]
    journal: Checkpoints | None
    delta: float
    max_epsilon: float | None

    @property
    def epsilon(self) -> float:
        """The epsilon of all that has been spent."""
        return self.accountant.epsilon(self.delta)

    def over_budget(self, number: int) -> str | None:
        """Why the budget does not allow a round, or None if it does."""
        if self.max_epsilon is None:
            return None
        trial = PrivacyAccountant(self.accountant.ledger)
        self.count(trial, number)
        if (epsilon := trial.epsilon(self.delta)) > self.max_epsilon:
            return f"another round would bring epsilon to {epsilon:.4g}, above {self.max_epsilon}"
        return None

    def spend(self, number: int) -> None:
        """Count a round that is about to run."""
        self.count(self.accountant, number)
        if self.journal is not None:
            self.journal.note_privacy(self.accountant.ledger)

    def spend_again(self, number: int) -> None:
        """Count another attempt at a round, in which the sites draw new noise."""
        if reason := self.over_budget(number):
            raise OverBudgetError(reason)
        self.spend(number)
