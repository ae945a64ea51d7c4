"""An executor that counts bytes and time around any other.

It implements the four `create_*` methods by passing each on. The bytes are those of the tensors
that go in as arguments and come out as results. Sequences are not counted, since that would read
data that may be on disk or at a client.

Ends with: 1 call: 6,000 bytes in, 400 bytes out
"""

import contextlib
import threading
import time
from collections import Counter

import attrs
import numpy as np

import fedcontract as fc


class CountingExecutor(fc.framework.Executor):
    def __init__(self, inner):
        self.counts = Counter()  # calls, bytes_in, bytes_out and seconds
        self.unsupported = inner.unsupported
        self._inner = inner
        self._lock = threading.Lock()

    def create_value(self, value, type_spec):
        with self._counting(bytes_in=size_of(value)):
            return self._wrap(self._inner.create_value(value, type_spec))

    def create_call(self, comp, arg=None):
        with self._counting(calls=1):
            return self._wrap(self._inner.create_call(comp.value, arg and arg.value))

    def create_struct(self, elements):
        with self._counting():
            return self._wrap(self._inner.create_struct([each.value for each in elements]))

    def create_selection(self, source, index):
        with self._counting():
            return self._wrap(self._inner.create_selection(source.value, index))

    def fetch(self, inner_value):
        # A lazy executor does its work only now, so this is timed too.
        with self._counting() as amounts:
            result = inner_value.compute()
            amounts["bytes_out"] = size_of(result)
        return result

    def close(self):
        self._inner.close()

    def _wrap(self, inner_value):
        return CountedValue(inner_value, inner_value.type_signature, self)

    @contextlib.contextmanager
    def _counting(self, **amounts):
        start = time.perf_counter()
        try:
            yield amounts
        finally:
            with self._lock:
                self.counts.update(amounts, seconds=time.perf_counter() - start)


@attrs.frozen(eq=False)
class CountedValue(fc.framework.ExecutorValue):
    """Its `value` is the inner executor's `ExecutorValue`."""

    executor: CountingExecutor

    def compute(self):
        return self.executor.fetch(self.value)


def size_of(value):
    """The bytes of the tensors in a value, as executors hold it."""
    match value:
        case tuple():
            return sum(map(size_of, value))
        case fc.framework.PerClient():
            return sum(map(size_of, value.fetch()))
        case np.ndarray() | np.generic():
            return sum(map(len, value.flat)) if value.dtype == object else value.nbytes
    return 0


def main():
    @fc.federated_computation(fc.FederatedType((np.float32, [100]), fc.CLIENTS))
    def mean(vectors):
        return fc.federated_mean(vectors)

    executor = CountingExecutor(fc.framework.LocalExecutor())
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        mean(np.ones((15, 100), np.float32))
    executor.close()
    print("{seconds:.3f} s in the executor".format_map(executor.counts))
    print(
        "{calls} call: {bytes_in:,} bytes in, {bytes_out:,} bytes out".format_map(executor.counts)
    )


if __name__ == "__main__":
    main()
