"""The type of a server's main function."""

from collections.abc import Callable

from fedcontract.flower.app import Context
from fedcontract.flower.grid import Grid

ServerAppCallable = Callable[[Grid, Context], None]
