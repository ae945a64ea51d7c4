"""What a site has spent of its privacy budget, for its operator to read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import attrs

from fedcontract.audit.budget import Budget
from fedcontract.audit.epsilon import Event, epsilon_of
from fedcontract.audit.policy import Policy
from fedcontract.deploy.participation import ledger


@attrs.frozen
class BudgetStatus:
    """The `epsilon` that a site has spent, over all its studies, at the `delta` of its policy.

    `used` is the share of the budget that is gone, and the site stops before it passes 1.
    `noisy_sums` counts the sums by `(sampling_rate, noise_multiplier)`. Of the `rounds`, the
    `unproved_rounds` ran while the site had no budget, and may have disclosed more than epsilon.
    """

    epsilon: float
    max_epsilon: float
    delta: float
    used: float
    noisy_sums: Mapping[Event, int] = attrs.field(hash=False)
    rounds: int
    unproved_rounds: int

    @classmethod
    def of(cls, spent: ledger.Spent, policy: Policy) -> BudgetStatus:
        """The status of a ledger's record under a policy."""
        if policy.max_epsilon is None or policy.delta is None:
            raise ValueError("The policy has no budget. Give it max_epsilon and delta.")
        return cls(
            epsilon=epsilon_of(spent.noisy_sums, policy.delta),
            max_epsilon=policy.max_epsilon,
            delta=policy.delta,
            used=Budget(policy.max_epsilon, policy.delta, spent.first_sums).used(spent.noisy_sums),
            noisy_sums=dict(spent.noisy_sums),
            rounds=spent.rounds,
            unproved_rounds=spent.unproved_rounds,
        )

    @property
    def summary(self) -> str:
        """One line on what is spent."""
        spent = f"Epsilon spent: {self.epsilon:.4g} of {self.max_epsilon:g}"
        return f"{spent}, at a delta of {self.delta:g}. Budget used: {self.used:.1%}."

    def __str__(self) -> str:
        lines = [
            self.summary,
            f"Rounds begun: {self.rounds:,}",
            *(
                f"Sums with a noise multiplier of {noise:g} and a sampling rate of {rate:g}: {n:,}"
                for (rate, noise), n in self.noisy_sums.items()
            ),
        ]
        if self.unproved_rounds:
            lines.append(
                f"Rounds that ran without a budget: {self.unproved_rounds:,}. "
                "The epsilon counts their noisy sums, and nothing else that they disclosed."
            )
        return "\n".join(lines)


def budget_status(work_dir: str | os.PathLike[str], policy: Policy) -> BudgetStatus:
    """Read the ledger in a client's work folder. It changes nothing, and the client may run."""
    if not any(Path(work_dir, name).exists() for name in (ledger.FILE_NAME, "id.txt")):
        raise FileNotFoundError(f"{work_dir} is no work folder: it has no {ledger.FILE_NAME}.")
    return BudgetStatus.of(ledger.read(Path(work_dir, ledger.FILE_NAME)), policy)
