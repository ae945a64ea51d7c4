"""Running the Python function behind a JAX leaf on real values, for debugging."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcontract.ir.leaves import Leaf
from fedcontract.jax.leaf import JaxLeaf
from fedcontract.jax.tracer import precision_for
from fedcontract.types.algebra import StructType


def run_eagerly(leaf: Leaf, parts: Sequence[Any], seed: Any) -> list[Any]:
    """The parts of the result. A leaf that was loaded has only its stored program to run."""
    if not isinstance(leaf, JaxLeaf) or leaf.function is None:
        return leaf.run(parts, seed)
    signature = leaf.type_signature
    sides = StructType([signature.parameter or StructType([]), signature.result])
    with precision_for(sides), jax.disable_jit():
        results = zip(leaf.function(*map(jnp.asarray, parts)), leaf.exported.out_avals, strict=True)
        return [np.asarray(result, aval.dtype) for result, aval in results]
