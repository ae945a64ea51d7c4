"""What a checkpoint asks of a strategy, in either API."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Self

from fedcontract.types.dtypes import is_real_number


class Stateful:
    """Gives and takes its state, and remembers what it was built with."""

    _given: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        strategy = super().__new__(cls)
        # A subclass may keep its arguments under any name. Objects are left out, so that the
        # strategy holds on to nothing and still pickles.
        given = tuple(map(_plain, args)), {k: _plain(x) for k, x in kwargs.items()}
        object.__setattr__(strategy, "_given", given)  # The class may be a frozen dataclass.
        return strategy

    def state_dict(self) -> dict[str, Any]:
        """The state to checkpoint beside the model: scalars, arrays, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. By default, each entry becomes an attribute."""
        for name in self.state_dict().keys() & state.keys():
            setattr(self, name, state[name])

    def _spent(self) -> Any:
        """The privacy that it has spent, as JSON data, which counts even if its round is lost."""
        return None

    def _restore_spent(self, spent: Any) -> None:
        """Restore what `_spent` last gave, which may be of a later round than the state is."""

    def _arguments(self) -> dict[str, Any]:
        """The numbers and text that its constructor was given, or has as defaults, by name."""
        positional, named = self._given
        _, *parameters = inspect.signature(type(self).__init__).parameters.values()
        own = {x.name: x.default for x in parameters if x.default is not x.empty}
        return own | dict(zip((x.name for x in parameters), positional, strict=False)) | named


def _plain(argument: Any) -> Any:
    return argument if isinstance(argument, str | None) or is_real_number(argument) else ...
