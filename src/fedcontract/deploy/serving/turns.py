"""When a study's large transfers begin, so that a server's memory does not grow with its cohort."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from fedcontract.deploy.protocol import WINDOW_BYTES

_AT_ONCE = 3
# More begin whenever all together fall behind this pace, which fills a link of 1 Gbit/s. It counts
# short sleeps and not the clock: those run late if the server is busy, and then more cannot help.
_BYTES_A_STEP, _STEP_SECONDS = 2**17, 0.001
# A burst makes up for a pause of a quarter of a second, and no more.
_MOST_LEAD_BYTES = 2**25


class Turns:
    """A few transfers run at once, or more if their links are slow. The others wait in line.

    One that runs holds a few MB, above all if the server cannot keep up with it.
    """

    def __init__(self) -> None:
        self._line, self._lock = threading.Lock(), threading.Lock()
        self._running = 0
        self._lead = 0  # By how many bytes they are ahead of the pace.

    @contextlib.contextmanager
    def taken(self, size: int) -> Iterator[tuple[Callable[[int], None], bool]]:
        """Wait for the turn of a transfer.

        The block gets a function to report bytes as they move, and whether it is beyond the few.
        """
        # A transfer shows nothing for a round trip, so its first window counts in advance.
        advance = min(size, WINDOW_BYTES)

        def note(moved: int) -> None:
            nonlocal advance
            self._add(lead=max(0, moved - advance))
            advance = max(0, advance - moved)

        with self._line:
            while self._running >= _AT_ONCE and self._lead > 0:
                time.sleep(_STEP_SECONDS)
                self._add(lead=-_BYTES_A_STEP)
            is_extra = self._running >= _AT_ONCE
            self._add(running=1, lead=advance)
        try:
            yield note, is_extra
        finally:
            self._add(running=-1)

    def _add(self, *, running: int = 0, lead: int = 0) -> None:
        with self._lock:
            self._running += running
            self._lead = min(self._lead + lead, _MOST_LEAD_BYTES) if self._running else 0
