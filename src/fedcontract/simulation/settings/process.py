"""The settings of a learning process: what it declares, and a digest of its contract."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.metadata
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fedcontract import version
from fedcontract.fingerprints.functions import function_settings, is_plain, plain
from fedcontract.fingerprints.settings import Settings, digest
from fedcontract.ir import codec, nodes
from fedcontract.ir.leaves import Leaf
from fedcontract.learning.optimizers.rule import Rule
from fedcontract.learning.optimizers.schedules import Scheduled, rate_at
from fedcontract.learning.templates import LearningProcess
from fedcontract.python.leaf import PythonLeaf
from fedcontract.templates import EstimationProcess
from fedcontract.types import containers

_SCHEDULE_POINTS = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 10_000)


def process_settings(process: LearningProcess, path: str) -> Settings:
    """The settings that distinguish one process from another, apart from its first state."""
    settings = dict(_described({**process.settings, "privacy": process.privacy}, path))
    bodies = nodes.bodies_in(process.next.body)
    for body in bodies:
        if isinstance(body, PythonLeaf) and body.implementation is not None:
            function = body.implementation.definition.function
            settings |= function_settings(function, f"{path}.{body.name}")
    positions = {body: position for position, body in enumerate(bodies)}
    return settings | {f"{path}.code": digest(x for y in bodies for x in _code(y, positions))}


@functools.cache
def release_settings() -> Settings:
    """Digests of the installed software. Code digests are comparable only if these match."""
    sources = sorted(Path(version.__file__).parent.rglob("*.py"))
    others = [str(sys.version_info[:2])]
    for package in ("jax", "keras", "numpy", "tensorflow", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            others.append(importlib.metadata.version(package))
    return {
        "release.library": digest([version.VERSION, *(source.read_bytes() for source in sources)]),
        "release.dependencies": digest(others),
    }


def _described(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, enum.Enum):
        yield path, value.name
    elif isinstance(value, str | PurePath):
        yield path, str(value)
    elif isinstance(value, np.ndarray | Set):
        items = value.tolist() if isinstance(value, np.ndarray) else sorted(map(repr, value))
        yield path, digest([repr(items)])
    elif is_plain(value):
        yield path, plain(value)
    elif isinstance(value, Mapping):
        for name, member in value.items():
            yield from _described(member, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        yield f"{path}.length", len(value)
        for index, member in enumerate(value):
            yield from _described(member, f"{path}[{index}]")
    elif isinstance(value, Rule):
        yield path, f"an optimizer with {', '.join(sorted(value.hparams))}"
        yield from _described(value.hparams, path)
    elif isinstance(value, Scheduled):
        yield from _described(value.optimizer, path)
        yield f"{path}.learning_rate", "by round" if value.over_rounds else "by step"
        for count in _SCHEDULE_POINTS:
            with contextlib.suppress(Exception):  # A user's schedule need not reach so far.
                yield (
                    f"{path}.learning_rate({count})",
                    f"{float(rate_at(value.schedule, count)):.4g}",
                )
    elif isinstance(value, EstimationProcess):
        yield from _described(value.report(value.initialize()), path)
    elif not callable(value):
        yield from _described_object(value, path)


def _described_object(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The name of an object's class, if public, and the fields of a record or library object."""
    kind = type(value)
    if not kind.__name__.startswith("_"):
        yield path, kind.__name__
    # A factory or optimizer of the user's may keep counts of its own, which are no settings.
    fields = containers.fields_of(value)
    if fields is None and kind.__module__.startswith("fedcontract."):
        fields = list(vars(value).items())
    yield from _described({str(name).lstrip("_"): x for name, x in fields or ()}, path)


def _code(body: nodes.Body, positions: Mapping[nodes.Body, int]) -> Iterator[Any]:
    yield str(body.type_signature)
    if isinstance(body, Leaf):
        yield body.stable_payload()
        return
    for node in body.nodes:
        match node.op:
            case nodes.Constant(array):
                yield codec.encode_tensor(array).SerializeToString()
            case nodes.Function(inner):
                yield str(positions[inner])
            case nodes.Pack() | nodes.Parameter() | nodes.Capture():
                yield type(node.op).__name__
            case _:
                yield repr(node.op)
        yield str(node.inputs)
    yield str(body.result)
