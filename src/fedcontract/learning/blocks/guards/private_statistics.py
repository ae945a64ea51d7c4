"""Non-trainable weights, such as BatchNorm's statistics, as part of a private update.

A client adds the change of its statistics to its update, so both share one clip and one noise. It
scales that change by the length of the update, or by a fixed clipping norm if that is more. So
however large the inputs are, the update keeps at least 85% of what clipping alone would leave. The
server takes the scale off again by dividing by a reference, which goes through the same mean.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.norms import global_norm
from fedcontract.learning import trees
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.types.dtypes import is_float

# The greatest lengths of the change's direction, its size and the reference, over that scale.
_DIRECTION, _SIZE, _REFERENCE = 0.5, 0.25, 0.25
_COPIES = 64  # Of the reference. Their spread shows the server how much noise there is.
_LARGEST_STEP = 4.0  # As a logarithm: some 50 times a statistic's scale in one round.
_STEP_BY_NOISE = 0.05  # The largest step for a signal that is as strong as the noise.
_LEAST_VARIANCE = 1e-5
_KINDS = re.compile("(?<![a-z])(mean|var|variance)(?![a-z])")


@attrs.frozen
class PrivateStatistics:
    """The positions of the float weights that training changes, and of the variances among them.

    `spreads` has the position of the variance that belongs to a mean. `clip` is the aggregator's
    fixed clipping norm, or 0.
    """

    positions: Sequence[int]
    variances: Collection[int]
    spreads: dict[int, int]
    clip: float

    @classmethod
    def of(cls, model: LocalModel, kept: Collection[int], clip: float) -> PrivateStatistics | None:
        """The statistics of a model that do not stay on the clients, or None if there are none."""
        first = model.initial_weights.non_trainable
        positions = [x for x in model.statistics if x not in kept and is_float(first[x].dtype)]

        def is_variance(at: int) -> bool:
            kinds = _KINDS.findall(model.statistics[at].lower())
            return kinds[-1] != "mean" if kinds else bool(np.all(first[at] > 0))

        variances = list(filter(is_variance, positions))
        spreads = {
            mean: variance
            for variance in reversed(variances)
            for mean in positions
            if mean < variance and first[mean].shape == first[variance].shape
        }
        has_elements = any(first[at].size for at in positions)
        return cls(positions, variances, spreads, clip) if has_elements else None

    def appended(self, update: Any, before: Any, after: Any) -> list[Any]:
        """A client's update, followed by the encoded change of its non-trainable weights."""
        steps = []
        for at in self.positions:
            change = (_wide(after[at]) - _wide(before[at])) / self._scale(before, at)
            step = arrays.minimum(arrays.log(1 + arrays.abs(change)), _LARGEST_STEP)
            steps.append(arrays.sign(change) * step)
        # Sent apart from its direction, a small change gets noise in proportion to its size.
        norm, length = global_norm(steps), arrays.maximum(global_norm(update), self.clip)
        factor = _DIRECTION * length / arrays.maximum(norm, 1e-12)
        size = _SIZE * length * arrays.sqrt(norm / _largest_norm(steps))
        reference = length * np.full(_COPIES, _REFERENCE / math.sqrt(_COPIES), np.float32)
        return [*update, *(factor * step for step in steps), size, reference]

    def update_in(self, appended: Any) -> list[Any]:
        """The update of the trainable weights, without what was appended to it."""
        return list(appended)[: -len(self.positions) - 2]

    def applied(self, mean: Any, weights: Any) -> ModelWeights:
        """The server's weights, with the statistics moved as the clients' mean says."""
        before = weights[1]
        *direction, size, reference = list(mean)[-len(self.positions) - 2 :]
        level = arrays.sum(reference) / _COPIES
        noise = arrays.maximum(global_norm(reference - level) / math.sqrt(_COPIES - 1), 1e-30)
        length = arrays.maximum(level * math.sqrt(_COPIES), noise) / _REFERENCE
        root = arrays.clip(size / (_SIZE * length), 0.0, 1.0)
        factor = root * root * _largest_norm(direction) / (_DIRECTION * length)
        after = []
        for at, part in zip(self.positions, direction, strict=True):
            # Only what stands out from the noise may move far, so noise alone does little harm.
            limit = arrays.minimum(_STEP_BY_NOISE * (part / noise) * (part / noise), _LARGEST_STEP)
            step, old = arrays.minimum(factor * arrays.abs(part), limit), _wide(before[at])
            new = old + arrays.sign(part) * (arrays.exp(step) - 1) * self._scale(before, at)
            if at in self.variances:
                new = arrays.maximum(new, old / 4)
            after.append(arrays.cast(new, arrays.type_of(before[at]).dtype))
        after = trees.choose(trees.is_finite(after), after, trees.picked(before, self.positions))
        return ModelWeights(weights[0], trees.replaced(before, self.positions, after))

    def _scale(self, weights: Any, at: int) -> Any:
        """The unit of a statistic's change. It follows from the server's weights, so is public."""
        if at in self.variances:
            return arrays.abs(_wide(weights[at])) + _LEAST_VARIANCE
        if at in self.spreads:
            return arrays.sqrt(self._scale(weights, self.spreads[at]))
        return arrays.abs(_wide(weights[at])) + 1


def _wide(x: Any) -> Any:
    return arrays.cast(x, np.float32)


def _largest_norm(steps: Sequence[Any]) -> float:
    count = sum(math.prod(size or 0 for size in arrays.type_of(x).shape or ()) for x in steps)
    return _LARGEST_STEP * math.sqrt(count)
