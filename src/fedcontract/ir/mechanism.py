"""The three constants of a record sum, which decide how much it tells about one record."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from fedcontract.ir.discrete_gaussian import DEVIATION

# The noise is this much larger than asked, to cover the rounding in clipping and adding.
_MARGIN = 1 + 1e-4
# Within these limits, no float64 that the sum needs overflows or loses digits.
_CLIPS = (1e-30, 1e30)
_MULTIPLIERS = (1e-9, 1e6)


@attrs.frozen
class Mechanism:
    """How a record sum samples its records, clips their shares and adds noise."""

    clip: float | None = None
    noise_multiplier: float = 0.0
    sampling_rate: float = 1.0

    def __attrs_post_init__(self) -> None:
        if self.clip is not None:
            _check_range("clip must be None, or", self.clip, *_CLIPS)
        if self.is_noisy:
            _check_range("noise_multiplier must be 0, or", self.noise_multiplier, *_MULTIPLIERS)
        if self.is_noisy and self.clip is None:
            raise ValueError("Noise needs a clip, since its deviation is noise_multiplier * clip.")
        if not 0 < self.sampling_rate <= 1:
            raise ValueError(
                f"sampling_rate must be above 0 and at most 1, but is {self.sampling_rate}."
            )

    @classmethod
    def of(cls, numbers: Sequence[float]) -> Mechanism:
        """The mechanism that has these `numbers`."""
        if len(numbers) != 3:
            raise ValueError(f"A record sum has three numbers, and not {len(numbers)}.")
        clip, noise_multiplier, sampling_rate = numbers
        return cls(None if clip == math.inf else clip, noise_multiplier, sampling_rate)

    @property
    def numbers(self) -> tuple[float, float, float]:
        """The constants as the IR holds them, where no clip is an infinite one."""
        clip = math.inf if self.clip is None else self.clip
        return clip, self.noise_multiplier, self.sampling_rate

    @property
    def is_noisy(self) -> bool:
        """Whether the sum gets noise."""
        return self.noise_multiplier != 0

    def grid(self, size: int) -> float:
        """The spacing of the grid on which a noisy sum of `size` numbers is released.

        Rounding to the grid lets one record move the sum by up to `sqrt(size)` more steps. The
        spacing makes `DEVIATION` steps equal `noise_multiplier` times the whole of that move.
        """
        assert self.clip is not None
        for_rounding = self.noise_multiplier * math.sqrt(size)
        if for_rounding > DEVIATION / 2:
            raise ValueError(f"The noise_multiplier is too large for a sum of {size:,} numbers.")
        return self.noise_multiplier * self.clip * _MARGIN / (DEVIATION - for_rounding)

    def __str__(self) -> str:
        given = attrs.asdict(self, filter=lambda field, value: value != field.default)
        return ", ".join(f"{name}={value:g}" for name, value in given.items())


def _check_range(rule: str, number: float, low: float, high: float) -> None:
    if not low <= number <= high:
        raise ValueError(f"{rule} from {low:g} to {high:g}, but is {number}.")
