"""TensorFlow Federated's own training loop and sampler."""

from __future__ import annotations

import asyncio
import collections
import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from fedcontract.simulation.sampling import generator
from fedcontract.templates import IterativeProcess
from fedcontract.types import containers
from fedcontract.types.source import type_error

Item = TypeVar("Item")


def build_uniform_sampling_fn(
    sample_range: Sequence[Item], replace: bool = False, random_seed: int | None = None
) -> Callable[[int, int], list[Item]]:
    """Make a function `(round_num, size)` that draws a sample. A seed fixes each round's sample."""

    def sample(round_num: int, size: int) -> list[Item]:
        random = (
            np.random.default_rng() if random_seed is None else generator(random_seed, round_num)
        )
        return [sample_range[at] for at in random.choice(len(sample_range), size, replace=replace)]

    return sample


def run_training_process(
    training_process: IterativeProcess,
    training_selection_fn: Callable[[int], Any],
    total_rounds: int,
    evaluation_fn: Callable[[Any, Any], Any] | None = None,
    evaluation_selection_fn: Callable[[int], Any] | None = None,
    rounds_per_evaluation: int = 1,
    program_state_manager: None = None,
    rounds_per_saving_program_state: int = 1,
    metrics_managers: Sequence[Any] | None = None,
) -> Any:
    """Run rounds 1 to `total_rounds` on the data that a function selects, and return the state.

    Each metrics manager's `release(metrics, key=round)` gets every round's metrics, and those of
    an evaluation before the first. For checkpoints, use `simulation.train`.
    """
    if program_state_manager is not None:
        raise type_error(
            "There are no program state managers.", "Use simulation.train(checkpoint_dir=...)."
        )
    state = training_process.initialize()
    for number in range(total_rounds + 1):
        metrics: dict[str, Any] = {}
        if number:
            started = time.perf_counter()
            state, trained = training_process.next(state, training_selection_fn(number))
            metrics |= dict(containers.to_elements(trained))  # type: ignore[arg-type]
            metrics |= {
                "training_time_in_seconds": time.perf_counter() - started,
                "round_number": number,
            }
        if evaluation_fn and evaluation_selection_fn and number % rounds_per_evaluation == 0:
            started = time.perf_counter()
            tested = dict(
                containers.to_elements(evaluation_fn(state, evaluation_selection_fn(number)))
            )
            tested["evaluation_time_in_seconds"] = time.perf_counter() - started
            metrics |= {f"evaluation/{name}": value for name, value in tested.items()}
        for manager in (metrics_managers or ()) if metrics else ():
            _finish(manager.release(collections.OrderedDict(metrics), key=number))
    return state


def _finish(released: Any) -> None:
    """Run a manager's coroutine in a thread of its own, where no event loop can be running."""
    if inspect.iscoroutine(released):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, released).result()
