"""The ops in a stored JAX program and what each can reach, read without compiling it."""

from __future__ import annotations

import jax

from fedcontract.ir.leaves import Reach
from fedcontract.jax import programs

_STRUCTURE = """
    builtin.module func.call func.func func.return sdy.mesh sdy.sharding_constraint
"""
# Left out on purpose: `rng` has a generator that outlives the call.
_PURE = """
    case composite constant get_tuple_element if optimization_barrier return tuple while

    abs add and atan2 bitcast_convert cbrt ceil clamp compare complex convert cosine
    count_leading_zeros divide exponential exponential_minus_one floor imag is_finite log
    log_plus_one logistic maximum minimum multiply negate not or popcnt power real reduce_precision
    remainder round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine sqrt subtract tan tanh xor

    broadcast_in_dim concatenate dynamic_broadcast_in_dim dynamic_gather dynamic_iota dynamic_pad
    dynamic_reshape dynamic_slice dynamic_update_slice gather get_dimension_size iota pad
    real_dynamic_slice reshape reverse scatter slice transpose

    cholesky convolution dot_general dynamic_conv fft reduce reduce_window rng_bit_generator
    select_and_scatter sort triangular_solve
"""
_NETWORK = """
    all_gather all_reduce all_to_all collective_broadcast collective_permute recv reduce_scatter
    send
"""
_PROCESS = "infeed outfeed"

_LAPACK = "gees geev gehrd geqrf gesdd getrf gtsv heevd hetrd orgqr potrf syevd sytrd trsm ungqr"
_CUSOLVER = "geqrf gesvd gesvdj getrf orgqr potrf syevd sytrd"
_PURE_CALLS = [
    *("shape_assertion", "ApproxTopK", "mhlo.erf", "mhlo.topk"),
    *(f"stablehlo.dynamic_{x}" for x in ("approx_top_k", "reduce_window", "top_k")),
    "stablehlo.dynamic_rng_bit_generator",
]
# The program states the sizes of a library call's results, and what the routine skips stays unset.
_MEMORY_CALLS = [
    "AllocateBuffer",
    *("cu_lu_pivots_to_permutation", "cu_threefry2x32_ffi", "cusparse_gtsv2_ffi"),
    *(f"lapack_{dtype}{routine}_ffi" for routine in _LAPACK.split() for dtype in "sdcz"),
    *(f"cusolver_{routine}_ffi" for routine in _CUSOLVER.split()),
]
_CALL = "custom_call:"

REACH: dict[str, Reach] = {
    **dict.fromkeys(_STRUCTURE.split(), "pure"),
    **{f"stablehlo.{name}": "pure" for name in _PURE.split()},
    **{f"stablehlo.{name}": "network" for name in _NETWORK.split()},
    **{f"stablehlo.{name}": "process" for name in _PROCESS.split()},
    **{_CALL + target: "pure" for target in _PURE_CALLS},
    **{_CALL + target: "memory" for target in _MEMORY_CALLS},
}


def ops_in(exported: jax.export.Exported) -> dict[str, Reach]:
    """Every op that a program names, for any platform. A custom call is named by its target."""
    with programs.module_of(exported) as module:
        names = {
            _CALL + op.attributes["call_target_name"].value
            if op.name == "stablehlo.custom_call"
            else op.name
            for op in programs.operations_in(module)
        }
    return {name: "process" if calls_back(name) else REACH.get(name, "unknown") for name in names}


def calls_back(name: str) -> bool:
    """Whether an op calls a function of the process that made the program."""
    return name.startswith(_CALL) and ("callback" in name.lower() or "call_tf" in name)
