"""The errors with which a strategy ends a run."""

from __future__ import annotations

__all__ = ["AggregationError", "InconsistentMessageReplies", "PrivacyBudgetExhausted"]


class _StrategyError(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)


class InconsistentMessageReplies(_StrategyError):
    """The replies lack what the strategy needs, such as the metric that gives their weight."""


class AggregationError(_StrategyError):
    """The strategy cannot make a new model from what it has been given."""


class PrivacyBudgetExhausted(_StrategyError):
    """Another round would spend more privacy than the accountant allows."""
