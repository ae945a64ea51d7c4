"""A complete executor, whose clients run on a pool of processes.

The base class compiles and runs the server's steps. What is left is to say where a chunk of
clients runs. A chunk and its result can be pickled, with any local computations in them.

Ends with: mean 49.5, and none of the 100 clients ran in this process
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import fedcontract as fc


class ProcessExecutor(fc.framework.CompilingExecutor):
    def __init__(self, workers=None):
        # A fork would copy TensorFlow's locks without its threads, so workers start afresh.
        self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))

    def run_stage(self, work):
        return work.run_on(self._pool.map)

    def close(self):
        self._pool.shutdown(cancel_futures=True)


def main():
    @fc.python_computation(np.float32, result=np.int64)
    def process_id(reading):
        return os.getpid()

    @fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
    def mean_and_places(readings):
        return fc.federated_mean(readings), fc.federated_map(process_id, readings)

    executor = ProcessExecutor(workers=2)
    try:
        with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
            mean, places = mean_and_places(range(100))
    finally:
        executor.close()
    here = places.count(os.getpid()) or "none"
    print(f"mean {mean}, and {here} of the {len(places)} clients ran in this process")


if __name__ == "__main__":
    main()
