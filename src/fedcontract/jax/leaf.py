"""A stored JAX program: checked against its type, and run by itself."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fedcontract.ir.failures import LeafError
from fedcontract.ir.leaves import Leaf, Reach
from fedcontract.jax import devices, ops, programs, records
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.parts import part_types, tensor_types
from fedcontract.types.values import infer_type


@attrs.frozen(eq=False, slots=False)
class JaxLeaf(Leaf):
    """An exported function with an argument and a result for each part.

    StableHLO cannot be differentiated, padded or mapped over clients. So a leaf that was traced in
    this process also keeps its `function` of the parts, and the `jaxpr` that this gave.
    """

    kind: ClassVar[str] = "jax"
    _is_type_safe: ClassVar[bool] = True
    function: Any = attrs.field(default=None, repr=False)
    jaxpr: Any = attrs.field(default=None, repr=False)
    _mapped: dict[tuple[bool, ...], Any] = attrs.field(factory=dict, init=False, repr=False)

    @functools.cached_property
    def exported(self) -> jax.export.Exported:
        """The function in the payload."""
        return programs.read(self.payload)

    def verify(self) -> None:
        exported, signature = self.exported, self.type_signature
        if calls := sorted(filter(ops.calls_back, self.ops())):
            raise ValueError(f"{self.name} calls back into its author's process, by {calls[0]}.")
        declared = part_types(signature.parameter or StructType([])), part_types(signature.result)
        found = [list(map(infer_type, avals)) for avals in (exported.in_avals, exported.out_avals)]
        if found != list(declared):
            actual = " -> ".join(str(StructType(side)) for side in found)
            raise TypeError(f"{self.name} is declared as {signature}, but its program is {actual}.")
        if not _is_plain(exported) or not _matches_its_module(exported):
            raise ValueError(f"The program of {self.name} does not match its own description.")

    def ops(self) -> Mapping[str, Reach]:
        return ops.ops_in(self.exported)

    def unread_parts(self) -> list[int]:
        parts = part_types(self.type_signature.parameter or StructType([]))
        return [at for at in range(len(parts)) if at not in self.exported.module_kept_var_idx]

    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        try:
            self._check_sizes(parts)
            with jax.enable_x64(True):
                return [np.asarray(result) for result in self._compiled(*parts)]
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            raise LeafError(f"{error}\n  {self.source or ''}".rstrip()) from error

    def run_eagerly(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        if self.function is None:
            return self.run(parts, seed)
        with precision_for(StructType(self.type_signature.children())), jax.disable_jit():
            results = self.function(*map(jnp.asarray, parts))
            pairs = zip(results, self.exported.out_avals, strict=True)
            return [np.asarray(result, aval.dtype) for result, aval in pairs]

    def for_records(self, varying: tuple[bool, ...], count: int) -> Any:
        if varying not in self._mapped:
            self._mapped[varying] = records.over_records(
                self.name, self.exported, self.jaxpr, varying
            )
        return self._mapped[varying]

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxLeaf, (self.name, self.type_signature, self.payload, self.source)

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(self.exported.call, compiler_options=devices.compiler_options())

    def _check_sizes(self, parts: Sequence[Any]) -> None:
        sizes: dict[str, int] = {}
        for part, aval in zip(parts, self.exported.in_avals, strict=True):
            for size, symbol in zip(part.shape, aval.shape, strict=True):
                if isinstance(symbol, int):
                    continue
                if size == 0:
                    empty = TensorType(part.dtype, part.shape)
                    raise ValueError(f"JAX cannot give an unknown size the value 0, as in {empty}.")
                if (known := sizes.setdefault(str(symbol), size)) != size:
                    raise ValueError(
                        f"{self.name} needs two unknown sizes to be equal, "
                        f"but they are {known} and {size}."
                    )


def precision_for(declared: Type) -> Any:
    """A block with JAX's 64-bit types, in this thread, if the type or the user has them."""
    wide = ("int64", "uint64", "float64", "complex128")
    is_wide = any(tensor.dtype.name in wide for tensor in tensor_types(declared))
    return jax.enable_x64(is_wide or jax.enable_x64.value)


def _is_plain(exported: jax.export.Exported) -> bool:
    """Whether a function only maps tensors to a list of tensors, on one device."""
    kept, count = list(exported.module_kept_var_idx), len(exported.in_avals)
    plain: Any = ((0,) * count, {}), [0] * len(exported.out_avals)
    return (
        [exported.in_tree, exported.out_tree] == list(map(jax.tree.structure, plain))
        and kept == sorted(set(kept).intersection(range(count)))
        and tuple(exported.platforms) == programs.PLATFORMS
        and exported.nr_devices == 1
        and not (exported.ordered_effects or exported.unordered_effects)
        and not exported.disabled_safety_checks
    )


def _matches_its_module(exported: jax.export.Exported) -> bool:
    """Whether the module's `main` has the declared types. JAX would convert them in silence."""

    def tensor(aval: Any) -> Any:
        unknown = ir.ShapedType.get_dynamic_size()
        shape = [size if isinstance(size, int) else unknown for size in aval.shape]
        return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(aval.dtype))

    with programs.module_of(exported) as module:
        platform = jax.ShapeDtypeStruct((), np.int32)
        kept = [exported.in_avals[position] for position in exported.module_kept_var_idx]
        results = list(map(tensor, exported.out_avals))
        # The number of the platform comes first, and is as wide as the tracer's integers were.
        wanted = [
            ir.FunctionType.get([tensor(first), *map(tensor, kept)], results)
            for first in (platform, platform.update(dtype=np.int64))
        ]
        return any(
            op.operation.name == "func.func" and op.sym_name.value == "main" and op.type in wanted
            for op in module.body
        )
