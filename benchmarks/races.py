"""The results of all entrants on one workload, and what follows from them."""

import json
import pathlib
import statistics
from collections.abc import Iterator

from entrants import ENTRANTS, PEERS
from workloads import SMALL

# A peer that takes this many times as long as the fastest peer will not take its place.
FAR_BEHIND = 1.5


class Race:
    """Each entrant's result in each turn that it took, kept in a file."""

    def __init__(self, workload: str, folder: pathlib.Path) -> None:
        self.workload, self.path = workload, folder / f"{workload}.json"
        self.turns = json.loads(self.path.read_text()) if self.path.exists() else {}

    def add(self, entrant: str, result: dict) -> None:
        self.turns.setdefault(entrant, []).append(result)
        (draft := self.path.with_suffix(".draft")).write_text(json.dumps(self.turns, indent=1))
        draft.replace(self.path)

    def clear(self) -> None:
        self.turns = {}
        self.path.unlink(missing_ok=True)

    def is_due(self, entrant: str, turn: int) -> bool:
        """Whether the entrant has yet to take this turn, where the first is 0."""
        if len(self.turns.get(entrant, ())) != turn:
            return False
        if turn and entrant in PEERS:
            fastest = self.median(self.fastest_peer(), "round_s")
            return self.median(entrant, "round_s") < FAR_BEHIND * fastest
        return not (turn and ENTRANTS[entrant].runs_once)

    def median(self, entrant: str, key: str) -> float:
        return statistics.median(turn[key] for turn in self.turns[entrant])

    def fastest_peer(self) -> str | None:
        present = [peer for peer in PEERS if peer in self.turns]
        return min(present, key=lambda peer: self.median(peer, "round_s"), default=None)

    def ratios(self, above: str | None, below: str, key: str = "round_s") -> list[float]:
        """One entrant's figure over another's, in each turn that both took."""
        pairs = zip(self.turns.get(above, ()), self.turns.get(below, ()), strict=False)
        return [x[key] / y[key] for x, y in pairs]

    def mismatches(self) -> Iterator[str]:
        """A sentence for each entrant whose test loss shows that it did other work."""
        judge = next((name for name in ("pfl", "torch", *ENTRANTS) if name in self.turns), None)
        for entrant, turns in self.turns.items():
            expected, limit = self.turns[judge][0]["test_loss"], self._tolerance(entrant)
            losses = [turn["test_loss"] for turn in turns]
            if wrong := [loss for loss in losses if not abs(loss - expected) <= limit]:
                yield (
                    f"On {self.workload}, {entrant} ends at a test loss of {wrong[0]} and {judge} "
                    f"at {expected}, so they did not do the same work."
                )

    def _tolerance(self, entrant: str) -> float:
        if self.workload in SMALL:
            return 1.5e-4  # Losses have four places, so two that agree can be one unit apart.
        # Each entrant draws its own dropout masks, and a Keras twin differs in details.
        if self.workload == "dropout" or entrant == "keras":
            return 0.01
        return 1e-3  # Rounding adds up: on resnet, even pfl and the plain loop differ.
