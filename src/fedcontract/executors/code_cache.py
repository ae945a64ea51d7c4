"""How a function or a part of a plan reaches worker processes, and the cache that keeps it.

The local executor's workers, Ray's actors and the pool of a user's own executor all use this. The
sender calls `pack`. A worker that has the digest already needs nothing else, and calls `load`.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import inspect
import linecache
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import attrs

from fedcontract.compiler.plan import Block, ClientStage, Slot, Step
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.pickling import Frames, Packer, unpack
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.ir import forks
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.nodes import Constant
from fedcontract.python import generators
from fedcontract.python.leaf import PythonLeaf
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import Context, use_context
from fedcontract.types.algebra import TensorType
from fedcontract.types.source import explain

Code = ClientStage | Block | Callable[..., Any]

# Fewer entries with Python leaves are kept, because their functions may have captured data.
_MOST_WITH_PYTHON, _MOST_WITHOUT = 8, 64
_PLAIN_OPS = Arithmetic, Constant
_CACHED_FUNCTION = type(functools.cache(print))


@attrs.frozen(eq=False)
class PackedCode:
    """Pickled code. `cells` has the source of functions from a notebook's cells.

    `fixed` is a pickled list of the parts that `frames` refers to, and that all copies can share.
    """

    digest: bytes
    has_python: bool
    frames: Frames = attrs.field(repr=False)
    fixed: Frames = attrs.field(repr=False)
    cells: dict[str, Any] = attrs.field(repr=False)


@attrs.define(eq=False)
class CachedCode:
    """A stage or block in a worker, with the objects in it that are made only once."""

    packed: PackedCode
    _kept: dict[int, Any] = attrs.field(factory=dict)
    _shared: Code | None = None
    _fixed: Sequence[Any] | None = None

    def load(self) -> Any:
        """The stage or block. If it has Python leaves, each call gives a new copy.

        With new copies of the functions' variables, no chunk can tell which chunks ran before it.
        Other code is the same object in every round, so it is compiled only in the first.
        """
        packed, is_first = self.packed, not self._kept
        if self._shared is not None:
            return self._shared
        code, copies = self._unpack(packed)
        if not packed.has_python:
            self._shared, self.packed = code, attrs.evolve(packed, frames=())
            return code
        if is_first and self._kept and copies:
            # Cached functions keep those generators unseeded, to load the same in every worker.
            code, copies = self._unpack(packed)
        for leaf in python_leaves(code):
            if leaf.implementation is not None:
                copies += generators.named_by(leaf.implementation.definition.function)
        _generators[code] = copies
        return code

    def _unpack(self, packed: PackedCode) -> Any:
        if self._fixed is None:
            self._fixed = unpack(packed.fixed)
        token = _being_loaded.set((self._kept, self._fixed))
        try:
            return unpack(packed.frames)
        finally:
            _being_loaded.reset(token)


_packed = weakref.WeakKeyDictionary[Code, PackedCode]()
# In a worker: the cache, with the most recently used entry last.
_cache: dict[bytes, CachedCode] = {}
_lock = forks.Lock()
_generators = weakref.WeakKeyDictionary[Code, list[Any]]()
_being_loaded = contextvars.ContextVar[tuple[dict[int, Any], Sequence[Any]]]("fedcontract_kept")


def pack(code: Code) -> PackedCode:
    """Pickle code, with the values that its functions' variables have now."""
    leaves, digest = python_leaves(code), hashlib.sha256()
    has_python = bool(leaves) or callable(code)
    packer = _CodePacker(shares=bool(leaves))
    try:
        frames = packer.pack((code, packer.generators))  # The list fills while the code is pickled.
    except Exception as error:
        if not has_python:
            raise
        raise _explained(error, code, leaves) from error
    fixed = Packer().pack(packer.fixed)
    for frame in (*frames, *fixed):
        digest.update(frame)
    # A notebook's cells are in no file, so errors could not quote their lines.
    files = {*packer.files, *(x.source.file for x in leaves if x.source)} & linecache.cache.keys()
    cells = {file: x for file in files if (x := linecache.cache[file])[1:2] == (None,)}
    return PackedCode(digest.digest(), has_python, frames, fixed, cells)


def pack_or_reuse(code: Code) -> PackedCode:
    """Like `pack`, but code without Python leaves never changes, and so its pickle is kept."""
    packed = _packed.get(code) or pack(code)
    return packed if packed.has_python else _packed.setdefault(code, packed)


def find(digest: bytes) -> CachedCode | None:
    """In a worker: the cached code that has this digest, if there is any."""
    with _lock:
        if digest in _cache:
            _cache[digest] = _cache.pop(digest)
        return _cache.get(digest)


def add(packed: PackedCode) -> CachedCode:
    """In a worker: the cached form of some code. A new entry pushes out the least recent one."""
    if cached := find(packed.digest):
        return cached
    linecache.cache.update(packed.cells)
    with _lock:
        cached = _cache.setdefault(packed.digest, CachedCode(packed))
        alike = [key for key, x in _cache.items() if x.packed.has_python == packed.has_python]
        if len(alike) > (_MOST_WITH_PYTHON if packed.has_python else _MOST_WITHOUT):
            del _cache[alike[0]]
    return cached


@contextlib.contextmanager
def isolated(code: Code) -> Iterator[None]:
    """Run a worker's copy of Python code so that its random numbers depend on seeds alone.

    Other workers have copies of the same generators, so each call reseeds them. For code that did
    not come from `CachedCode.load`, this does nothing.
    """
    if code not in _generators:
        yield
        return
    generators.own(_generators[code])
    try:
        with use_context(_NestedCalls()):
            yield
    finally:
        generators.own([])


def blocks_of(code: Code) -> Sequence[Block]:
    """The blocks that a worker may run."""
    if callable(code):
        return []
    return [code] if isinstance(code, Block) else [code.step, code.zero, code.merge]


def python_leaves(code: Code) -> list[PythonLeaf]:
    """The Python leaves in a stage or block."""
    steps = (step for block in blocks_of(code) for step in block.all_steps())
    return [step.op for step in steps if isinstance(step.op, PythonLeaf)]


class _NestedCalls(Context):
    """Runs the computations that a Python leaf calls, seeded from the leaf's own generator."""

    def invoke(self, computation: Computation, argument: Any) -> Any:
        context = ExecutionContext(ReferenceExecutor(), seed=random.getrandbits(64))
        return context.invoke(computation, argument)


class _CodePacker(Packer):
    def __init__(self, *, shares: bool = False) -> None:
        super().__init__()
        self.generators: list[Any] = []
        self.fixed: list[Any] = []
        self.files: set[str] = set()
        self._count, self._shares = 0, shares

    def reducer_override(self, value: Any) -> Any:
        if self._shares and _is_fixed(value):
            self.fixed.append(value)
            return _fixed_part, (len(self.fixed) - 1,)
        if isinstance(value, Leaf) and not isinstance(value, PythonLeaf):
            return self._once(*value.__reduce__())
        if isinstance(value, _CACHED_FUNCTION):
            if "<" in value.__qualname__ or not self.is_importable(value.__module__):
                return self._once(_cached, (value.__wrapped__, value.cache_parameters()))
        if generators.is_generator(value):
            self.generators.append(value)
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
        return super().reducer_override(value)

    def _once(self, *recipe: Any) -> tuple[Any, ...]:
        """Graphs and caches are costly to make again, so a worker keeps its first copy."""
        self._count += 1
        return _first_copy, (self._count, *recipe)


def _first_copy(number: int, make: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return _being_loaded.get()[0].setdefault(number, make(*arguments))


def _is_fixed(value: Any) -> bool:
    """Whether this is a part of a plan that holds none of the user's functions or classes."""
    match value:
        case Slot():
            return isinstance(value.type, TensorType)
        case Step(op, inputs, outputs):
            return isinstance(op, _PLAIN_OPS) and all(map(_is_fixed, (*inputs, *outputs)))
        case Block(parameters, steps, results):
            return all(map(_is_fixed, (*parameters, *steps, *results)))
    return isinstance(value, TensorType)


def _fixed_part(position: int) -> Any:
    return _being_loaded.get()[1][position]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _pickles(value: Any) -> bool:
    try:
        _CodePacker().pack(value)
    except Exception:
        return False
    return True


def _explained(error: Exception, code: Code, leaves: Sequence[PythonLeaf]) -> TypeError:
    name, function, source, way_out = "The code", code, None, ""
    if leaves:
        leaf = next((leaf for leaf in leaves if not _pickles(leaf)), leaves[0])
        name, function, source = leaf.name, leaf.resolve().definition.function, leaf.source
        way_out = ", or run on a ReferenceExecutor"
    names = _unpicklable_path(function, seen=[])
    uses = f"it uses {', which uses '.join(map(repr, names))}" if names else "it does not pickle"
    problem = f"{name} cannot be sent to a worker process, because {uses}: {error}."
    return TypeError(explain(problem, f"Make that object inside the function{way_out}.", source))


def _unpicklable_path(holder: Any, seen: list[Any]) -> list[str]:
    """The chain of variables that leads from a function to something that does not pickle."""
    seen.append(holder)
    for name, value in _held_by(holder):
        if not any(value is each for each in seen) and not _pickles(value):
            return [*filter(None, [name]), *_unpicklable_path(value, seen)]
    return []


def _held_by(holder: Any) -> Iterable[tuple[str, Any]]:
    """A function's variables by name, or without names what a container or an object holds."""
    if inspect.isfunction(holder):
        used = inspect.getclosurevars(holder)
        return {**used.globals, **used.nonlocals}.items()
    if isinstance(holder, functools.partial):
        holder = [holder.func, holder.args, holder.keywords]
    if not isinstance(holder, list | tuple):
        holder = (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).values()
    return [("", value) for value in holder]
