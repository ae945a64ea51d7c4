"""A clock that a test moves, so that it neither waits for a deadline nor races one."""


class Clock:
    """Takes the place of `time` in some modules. It runs as usual, and can be put forward."""

    def __init__(self, monkeypatch, *modules):
        self._time, self._ahead = modules[0].time, 0.0
        for module in modules:
            monkeypatch.setattr(module, "time", self)

    def advance(self, seconds):
        self._ahead += seconds

    def monotonic(self):
        return self._time.monotonic() + self._ahead

    def __getattr__(self, name):
        return getattr(self._time, name)
