"""The types of a `ClientApp`'s functions and of its mods."""

from collections.abc import Callable

from fedcontract.flower.app import Context, Message

__all__ = ["ClientAppCallable", "Mod"]

ClientAppCallable = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, ClientAppCallable], Message]
