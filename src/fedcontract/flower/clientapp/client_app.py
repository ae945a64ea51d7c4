"""What a node runs: a function for each type of message, inside its mods."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from fedcontract.flower.app import Context, Message, MessageType
from fedcontract.flower.app.lifespan import Lifespan, within
from fedcontract.flower.app.metadata import DEFAULT_ACTION, category_and_action
from fedcontract.flower.clientapp import classic
from fedcontract.flower.clientapp.classic import ClientFn
from fedcontract.flower.clientapp.typing import ClientAppCallable, Mod

_Function = TypeVar("_Function", bound=ClientAppCallable)
_Lifespan = TypeVar("_Lifespan", bound=Lifespan)


class ClientApp:
    """A node's functions, or else a classic `client_fn`, which makes a client for each call.

    `mods` wrap every function, and the first is the outermost.

    >>> from fedcontract.flower.app import RecordDict
    >>> app = ClientApp()
    >>> @app.query()
    ... def echo(message, context):
    ...     return Message(message.content, reply_to=message)
    >>> app(Message(RecordDict(), 7, "query"), Context()).metadata.src_node_id
    7
    """

    def __init__(
        self, client_fn: ClientFn | None = None, mods: Sequence[Mod] | None = None
    ) -> None:
        if client_fn is not None:
            classic.takes_cid(client_fn)  # It refuses what is no client_fn.
        self.client_fn = client_fn
        self.mods = _checked(mods)
        # By category and action: the function, and the mods that are its own.
        self.functions: dict[tuple[str, str], tuple[ClientAppCallable, list[Mod]]] = {}
        self.lifespan_fn: Lifespan | None = None

    def __call__(self, message: Message, context: Context) -> Message:
        """The reply of the function for this message's type."""
        with within(self.lifespan_fn, context):
            function, own_mods = self._function_for(message.metadata.message_type)
            for mod in reversed([*self.mods, *own_mods]):
                function = _Wrapped(mod, function)
            return function(message, context)

    def train(
        self, action: str = DEFAULT_ACTION, *, mods: Sequence[Mod] | None = None
    ) -> Callable[[_Function], _Function]:
        """A decorator that registers the function for "train", or for "train.ACTION"."""
        return self._decorator(MessageType.TRAIN, action, mods)

    def evaluate(
        self, action: str = DEFAULT_ACTION, *, mods: Sequence[Mod] | None = None
    ) -> Callable[[_Function], _Function]:
        """A decorator that registers the function for "evaluate", or for "evaluate.ACTION"."""
        return self._decorator(MessageType.EVALUATE, action, mods)

    def query(
        self, action: str = DEFAULT_ACTION, *, mods: Sequence[Mod] | None = None
    ) -> Callable[[_Function], _Function]:
        """A decorator that registers the function for "query", or for "query.ACTION"."""
        return self._decorator(MessageType.QUERY, action, mods)

    def lifespan(self) -> Callable[[_Lifespan], _Lifespan]:
        """A decorator for a generator that takes the context, and yields once for each message."""

        def register(function: _Lifespan) -> _Lifespan:
            self.lifespan_fn = function
            return function

        return register

    def _decorator(
        self, category: str, action: str, mods: Sequence[Mod] | None
    ) -> Callable[[_Function], _Function]:
        if self.client_fn is not None:
            raise ValueError(f"A ClientApp has either a client_fn or @app.{category}(), not both.")
        if callable(action):
            raise TypeError(f"Write the decorator with parentheses: @app.{category}().")

        def register(function: _Function) -> _Function:
            if not (isinstance(action, str) and action.isidentifier()):
                raise ValueError(f"Expected an identifier as the action but got {action!r}.")
            if (category, action) in self.functions:
                raise ValueError(f"A {category} function named {action!r} is already registered.")
            self.functions[category, action] = function, _checked(mods)
            return function

        return register

    def _function_for(self, message_type: str) -> tuple[ClientAppCallable, list[Mod]]:
        if self.client_fn is not None:
            return functools.partial(classic.reply_of, self.client_fn), []
        category, action = key = category_and_action(message_type)
        if key not in self.functions:
            known = ", ".join(map(".".join, self.functions)) or "none"
            raise ValueError(
                f"No {category} function registered with name {action!r}. The app has: {known}."
            )
        return self.functions[key]


class _Wrapped:
    """A function inside one mod."""

    def __init__(self, mod: Mod, inner: ClientAppCallable) -> None:
        self._mod, self._inner = mod, inner
        self.__name__ = _name(mod)

    def __call__(self, message: Message, context: Context) -> Message:
        return self._mod(message, context, self._call_next)

    def _call_next(self, message: Message, context: Context) -> Message:
        # Otherwise the mod would fail on None, and take the blame.
        if (reply := self._inner(message, context)) is None:
            raise TypeError(
                f"{_name(self._inner)} returned None. It must return a reply: "
                "Message(content, reply_to=message)."
            )
        return reply


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _checked(mods: Sequence[Mod] | None) -> list[Mod]:
    if callable(mods) or not all(map(callable, listed := list(mods or ()))):
        raise TypeError(f"Expected a list of functions as mods but got {mods!r:.100}.")
    return listed
