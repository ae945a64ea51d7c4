"""The global random generators, seeded for one call of a function.

Left alone, what a client drew would depend on which clients its worker had run before.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import attrs
import numpy as np

from fedcontract.ir import seeds


@contextlib.contextmanager
def seeded(seed: Any) -> Iterator[None]:
    """Seed the generators of `random`, NumPy and PyTorch, and put their states back afterwards."""
    # All three are Mersenne Twisters, so one seed would give them the same numbers.
    for_python, for_numpy, for_torch = seeds.mix(seed, np.arange(3)).view(np.uint64).tolist()
    with contextlib.ExitStack() as stack:

        def seed_torch(torch: Any) -> None:
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(for_torch)

        stack.callback(random.setstate, random.getstate())
        random.seed(for_python)
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        np.random.seed(divmod(for_numpy, 2**32))
        if sys.modules.get("torch"):
            seed_torch(sys.modules["torch"])
        else:  # The function itself may be the first to import it.
            finder = _AfterImport("torch", seed_torch)
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield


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
