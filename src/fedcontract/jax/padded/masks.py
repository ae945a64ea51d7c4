"""For each of JAX's primitives, what keeps padding out of the real part of its result.

Most need nothing, since they treat rows apart. One that reduces over a padded axis has the padding
replaced first. One that is not listed here is refused, and its stage runs client by client.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from fedcontract.fusion.driver import NotFusableError
from fedcontract.ir.arithmetic import extremes

_KEEP_ROWS_APART = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh digamma
    div eq erf erf_inv erfc exp exp2 expm1 floor fma fmuladd ge gt igamma igammac imag integer_pow
    is_finite le lgamma log log1p log2 logistic lt max min mul name ne neg nextafter not
    one_minus_square optimization_barrier or polygamma population_count pow real reduce_precision
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sqrt square stop_gradient sub tan tanh xor

    broadcast_in_dim iota random_fold_in random_seed random_unwrap random_wrap squeeze stack
    transpose unstack
"""


@attrs.frozen(eq=False)
class Use:
    """A primitive about to be applied. A rule may change its `operands` and `params`.

    `inputs` and `outputs` have, for each operand and result, the true size of each padded axis.
    """

    equation: Any
    operands: list[Any]
    params: dict[str, Any]
    inputs: Sequence[Mapping[int, Any]]
    outputs: Sequence[Mapping[int, Any]]

    @property
    def shapes(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """The symbolic shapes of the first operand and the first result."""
        return self.equation.invars[0].aval.shape, self.equation.outvars[0].aval.shape

    def fill(self, position: int, axes: Iterable[int], value: Any) -> None:
        """Put a value in an operand's padding, along some axes."""
        for axis in sorted(self.inputs[position].keys() & set(axes)):
            array = self.operands[position]
            rows = jax.lax.broadcasted_iota(np.int32, array.shape, axis)
            is_real = rows < self.inputs[position][axis]
            self.operands[position] = jnp.where(is_real, array, np.asarray(value, array.dtype))

    def refuse_if(self, condition: object) -> None:
        """Give up on a use that would mix padding with real rows."""
        if condition:
            raise NotFusableError(f"{self.equation.primitive.name} along the padded axis")


Rule = Callable[[Use], None]


def protect(use: Use) -> None:
    """Make a use safe, or raise `NotFusableError`."""
    name = use.equation.primitive.name
    if name not in _RULES:
        raise NotFusableError(f"{name} on a padded array")
    _RULES[name](use)


def _reduction(neutral: Callable[[np.dtype[Any]], Any]) -> Rule:
    return lambda use: use.fill(0, use.params["axes"], neutral(use.operands[0].dtype))


def _extreme(end: int) -> Rule:
    def neutral(dtype: np.dtype[Any]) -> Any:
        if dtype == np.bool_:
            return bool(end)
        return extremes(np.dtype(float) if jnp.issubdtype(dtype, np.floating) else dtype)[end]

    return _reduction(neutral)


def _along(axes: Callable[[Use], Iterable[int]]) -> Rule:
    """The rule of a primitive that moves or mixes elements along some axes, and no others."""

    def rule(use: Use) -> None:
        touched = set(axes(use))
        use.refuse_if(any(touched & padded.keys() for padded in (*use.inputs, *use.outputs)))

    return rule


def _differing(sizes: Iterable[Any], plain: Any) -> list[int]:
    return [axis for axis, size in enumerate(sizes) if size != plain]


def _resized(use: Use) -> list[int]:
    return [axis for axis, (old, new) in enumerate(zip(*use.shapes, strict=True)) if old != new]


def _windowed(use: Use) -> list[int]:
    names = "window_dimensions", "window_strides", "base_dilation"
    stepped = [axis for name in names for axis in _differing(use.params.get(name, ()), 1)]
    return [*stepped, *_differing(map(tuple, use.params["padding"]), (0, 0))]


def _reshape(use: Use) -> None:
    # Real elements stay in front if as many elements come before the padded axis as did.
    (old, *more_old), (new, *more_new) = use.inputs[0], use.outputs[0]
    before = math.prod(use.shapes[0][:old]), math.prod(use.shapes[1][:new])
    use.refuse_if(more_old or more_new or use.params["dimensions"] or before[0] != before[1])


def _random(use: Use) -> None:
    # Threefry numbers the elements in order, so padding at the end changes none before it.
    key = use.operands[0]
    counts = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    later = [axis for axis in use.outputs[0] if axis > key.ndim]
    use.refuse_if(not counts or any(math.prod(use.shapes[1][key.ndim : x]) != 1 for x in later))


def _dot(use: Use) -> None:
    # Both sides are filled, because zero times an infinity is not zero.
    for position, contracted in enumerate(use.params["dimension_numbers"][0]):
        use.fill(position, contracted, 0)


def _convolution(use: Use) -> None:
    # The batch may be padded, and in a kernel's gradient that is the axis of the features.
    left, right, _ = use.params["dimension_numbers"]
    groups = use.params["batch_group_count"], use.params["feature_group_count"]
    allowed = {axis for axis, count in zip(left, groups, strict=False) if count == 1}
    use.refuse_if(use.inputs[0].keys() - allowed or use.inputs[1].keys() - {right[1]})
    use.fill(0, [left[1]], 0)
    use.fill(1, [right[1]], 0)


def _bound_indices(use: Use, axes: Sequence[int], single: Sequence[int]) -> None:
    # An index past the real rows must act as one past the end, and not reach the padding.
    modes = jax.lax.GatherScatterMode
    clips = use.params["mode"] == modes.CLIP or (
        use.params["mode"] == modes.PROMISE_IN_BOUNDS and use.equation.primitive.name == "gather"
    )
    for position, axis in enumerate(axes):
        if axis in use.inputs[0]:
            indices, count = use.operands[1], use.inputs[0][axis]
            use.refuse_if(axis not in single or indices.dtype.itemsize < 4)
            beyond = jnp.asarray(count - 1 if clips else use.operands[0].shape[axis], indices.dtype)
            is_beyond = (indices >= count) & (np.arange(len(axes)) == position)
            use.operands[1] = jnp.where(is_beyond, beyond, indices)
    use.refuse_if(use.operands[1].ndim - 1 in use.inputs[1])
    use.params.update(unique_indices=False, indices_are_sorted=False)


def _gather(use: Use) -> None:
    numbers, sizes = use.params["dimension_numbers"], use.equation.params["slice_sizes"]
    use.refuse_if(any(sizes[axis] not in (1, use.shapes[0][axis]) for axis in use.inputs[0]))
    _bound_indices(use, numbers.start_index_map, [x for x in use.inputs[0] if sizes[x] == 1])


def _scatter(use: Use) -> None:
    numbers = use.params["dimension_numbers"]
    _bound_indices(use, numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims)
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    spanned = [axis for axis in range(use.operands[0].ndim) if axis not in single]
    for axis, window in zip(spanned, numbers.update_window_dims, strict=True):
        if axis in use.inputs[0] or window in use.inputs[2]:
            use.refuse_if(use.shapes[0][axis] != use.equation.invars[2].aval.shape[window])
    if use.equation.primitive.name == "scatter-add":
        use.fill(2, use.inputs[2], 0)
    else:
        use.refuse_if(use.inputs[1].keys() - set(numbers.scatter_indices_batching_dims))


def _dynamic_slice(use: Use) -> None:
    # One row may be taken. A start past the end means the last row, which must be a real one.
    for axis in use.inputs[0].keys() & set(_resized(use)):
        use.refuse_if(use.shapes[1][axis] != 1)
        start = use.operands[1 + axis]
        use.operands[1 + axis] = jnp.minimum(start, use.inputs[0][axis] - 1).astype(start.dtype)
    use.refuse_if(use.outputs[0].keys() & set(_resized(use)))


def _updated(use: Use) -> list[int]:
    pairs = zip(use.shapes[0], use.equation.invars[1].aval.shape, strict=True)
    return [axis for axis, (whole, update) in enumerate(pairs) if whole != update]


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    **_each(_KEEP_ROWS_APART, lambda use: None),
    **_each("reduce_sum reduce_or reduce_xor", _reduction(lambda _: 0)),
    "reduce_prod": _reduction(lambda _: 1),
    "reduce_and": _reduction(lambda dtype: ~np.zeros((), dtype)),
    **_each("reduce_max argmax", _extreme(0)),
    **_each("reduce_min argmin", _extreme(1)),
    **_each("slice tile", _along(_resized)),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _along(_updated),
    "pad": _along(lambda use: _differing(map(tuple, use.params["padding_config"]), (0, 0, 0))),
    "rev": _along(lambda use: use.params["dimensions"]),
    **_each("concatenate sort", _along(lambda use: [use.params["dimension"]])),
    **_each(
        "cumlogsumexp cummax cummin cumprod cumsum split top_k",
        _along(lambda use: [use.params["axis"]]),
    ),
    **_each(
        "reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add",
        _along(_windowed),
    ),
    **_each("random_bits random_split", _random),
    **_each("scatter scatter-add", _scatter),
    "reshape": _reshape,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
}
