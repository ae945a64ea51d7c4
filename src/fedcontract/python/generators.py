"""Random generators, seeded for one call of a function.

Left alone, what a client drew would depend on which clients its worker had run before, and every
copy of a generator would give the same numbers.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib.machinery
import operator
import random
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import attrs
import numpy as np

from fedcontract.ir import seeds

# In a worker: the generators that the stage at hand brought with it, or found in its modules.
_copies: list[Any] = []
_is_secret = contextvars.ContextVar("fedcontract_secret_generators", default=False)
# Where the state of PyTorch's generator has its 624 words, each in 8 bytes.
_TORCH_WORDS = slice(3, 3 + 624)


def is_generator(value: Any) -> bool:
    """Whether this is an object that holds the state of a stream of random numbers."""
    return _reseeder(value) is not None


def own(copies: Iterable[Any]) -> None:
    """In a worker: make `seeded` reseed these generators too, since other workers have copies."""
    _copies[:] = {id(copy): copy for copy in copies}.values()


def named_by(function: Any) -> list[Any]:
    """The generators among the global variables that a function names.

    Others in its module may serve to load the same data in every worker.
    """
    if not isinstance(function, FunctionType):
        return []
    codes = [function.__code__]
    for code in codes:
        codes += (constant for constant in code.co_consts if isinstance(constant, CodeType))
    values = (function.__globals__.get(name) for code in codes for name in code.co_names)
    return list(filter(is_generator, values))


@contextlib.contextmanager
def in_secret() -> Iterator[None]:
    """Within the block, `seeded` takes the generators' states from the operating system."""
    token = _is_secret.set(True)
    try:
        yield
    finally:
        _is_secret.reset(token)


@contextlib.contextmanager
def seeded(seed: Any) -> Iterator[None]:
    """Seed the generators of `random`, NumPy and PyTorch, and put their states back afterwards."""
    # All three are Mersenne Twisters, so one seed would give them the same numbers.
    for_python, for_numpy, for_torch = seeds.mix(seed, np.arange(3)).view(np.uint64).tolist()
    is_secret = _is_secret.get()
    for position, copy in enumerate(_copies, 3):
        reseed: Any = _reseeder(copy)
        reseed(copy, int(seeds.mix(seed, position)) % 2**63)
    with contextlib.ExitStack() as stack:

        def seed_torch(torch: Any) -> None:
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(for_torch)
            if is_secret:  # PyTorch uses 32 bits of a seed, which are few enough to try them all.
                state = torch.default_generator.get_state()
                words = state.numpy().view(np.uint64)[_TORCH_WORDS]
                words[:] = np.frombuffer(secrets.token_bytes(4 * len(words)), np.uint32)
                torch.default_generator.set_state(state)

        stack.callback(random.setstate, random.getstate())
        random.seed(None if is_secret else for_python)
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        np.random.seed(None if is_secret else divmod(for_numpy, 2**32))
        if sys.modules.get("torch"):
            seed_torch(sys.modules["torch"])
        else:  # The function itself may be the first to import it.
            finder = _AfterImport("torch", seed_torch)
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield


def _seed_bits(bits: Any, seed: int) -> None:
    # Unlike `state`, this has the seeds that `spawn` hands out.
    bits.__setstate__(type(bits)(seed).__getstate__())


def _seed_legacy(generator: np.random.RandomState, seed: int) -> None:
    kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
    generator.set_state(kind(seed).state)


# By the module and the name of the class, so that no framework has to be imported.
_RESEEDERS: dict[tuple[str, str], Callable[[Any, int], Any]] = {
    ("random", "Random"): lambda x, seed: x.seed(seed),
    ("numpy.random", "Generator"): lambda x, seed: _seed_bits(x.bit_generator, seed),
    ("numpy.random", "BitGenerator"): _seed_bits,
    ("numpy.random", "RandomState"): _seed_legacy,
    ("torch", "Generator"): lambda x, seed: x.manual_seed(seed),
    ("tensorflow", "random.Generator"): lambda x, seed: x.reset_from_seed([0, seed, seed]),
    ("keras", "random.SeedGenerator"): lambda x, seed: x.state.assign(divmod(seed >> 1, 2**31)),
}


def _reseeder(value: Any) -> Callable[[Any, int], Any] | None:
    kind: Any = type(value)
    return _reseeder_of(kind)


@functools.lru_cache(maxsize=1024)
def _reseeder_of(kind: type) -> Callable[[Any, int], Any] | None:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    for (module, name), reseed in _RESEEDERS.items():
        if module.partition(".")[0] in packages:
            if issubclass(kind, operator.attrgetter(name)(importlib.import_module(module))):
                return reseed
    return None


@attrs.frozen(eq=False)
class _AfterImport:
    """A finder that hands a module to `then` as soon as it has been imported."""

    name: str
    then: Callable[[ModuleType], None]

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self.then(module)

        spec.loader.exec_module = exec_module
        found: importlib.machinery.ModuleSpec = spec
        return found
