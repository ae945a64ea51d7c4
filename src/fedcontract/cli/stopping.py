"""Ending a client's process while one of its threads is in a framework's step."""

from __future__ import annotations

import logging
import os
import threading

_GRACE_SECONDS = 3.0


def exit_soon(status: int) -> None:
    """End the process in a few seconds, unless it has ended by then.

    Nothing can interrupt such a step, and its answer would not be sent. Every file is replaced
    whole, and the server asks for the task again or goes on without it.
    """

    def leave() -> None:
        logging.getLogger("fedcontract").warning("A task is left unfinished, and is not answered.")
        os._exit(status)

    timer = threading.Timer(_GRACE_SECONDS, leave)
    timer.daemon = True
    timer.start()
