"""A leaf's payload: what `jax.export` serialises, with no trace of where it was written."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

PLATFORMS = ("cpu", "cuda")


def write(exported: jax.export.Exported) -> bytes:
    """The payload of an exported function."""
    with module_of(exported) as module:
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        stripped = serialized(module)
    return bytes(dataclasses.replace(exported, mlir_module_serialized=stripped).serialize())


def serialized(module: Any) -> bytes:
    """StableHLO as the bytes that an exported function holds."""
    oldest = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    version = stablehlo.get_version_from_compatibility_requirement(oldest)
    return bytes(stablehlo.serialize_portable_artifact(module, version, True))


def read(payload: bytes) -> jax.export.Exported:
    """The function in a payload. Its StableHLO is still only bytes."""
    with _reading(), jax.enable_x64(True):
        return jax.export.deserialize(bytearray(payload))


@contextlib.contextmanager
def module_of(exported: jax.export.Exported) -> Iterator[Any]:
    """A function's StableHLO, parsed but not compiled."""
    with mlir.make_ir_context() as context, ir.Location.unknown():
        with _reading():
            module = stablehlo.deserialize_portable_artifact(
                context, exported.mlir_module_serialized
            )
            module.operation.verify()
        yield module


def operations_in(module: Any) -> Iterator[Any]:
    """Every operation, in any function or region."""
    waiting = [module.operation]
    while waiting:
        yield (operation := waiting.pop())
        for region in operation.regions:
            waiting += (inner.operation for block in region for inner in block)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The readers of flatbuffers and of MLIR raise many classes.
        raise ValueError(f"A JAX program cannot be read: {error!r:.300}") from error
