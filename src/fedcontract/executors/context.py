"""The context in which calling a computation runs it."""

from __future__ import annotations

import copy
import hashlib
import itertools
import logging
import numbers
import operator
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from fedcontract.compiler.profiling import section
from fedcontract.compiler.staging import plan_of
from fedcontract.executors.arguments import Cohort, from_python, to_python
from fedcontract.executors.interface import Executor, Invocation
from fedcontract.executors.remote import ReachesClients
from fedcontract.executors.turnout import KeepsTurnout, RoundInvocation, Turnout
from fedcontract.ir import forks, nodes, noise, seeds
from fedcontract.ir.leaves import Leaf
from fedcontract.tracing.computation import Computation, closed_body
from fedcontract.tracing.context import Context, set_default_context
from fedcontract.tracing.federated import federated_computation
from fedcontract.types.algebra import FunctionType, StructType, Type, contains
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import struct_members

NoiseKey = int | str | bytes

_log = logging.getLogger("fedcontract")


class ExecutionContext(Context):
    """Turns Python arguments into an executor's values, and its results into Python values.

    A call with no argument at the clients has `default_num_clients`. With a `seed`, stateful random
    ops give the same numbers for the same series of calls; without one, they never repeat.

    No seed repeats `federated_noise`, whose key comes from the operating system for each call. A
    `noise_key` makes it repeat, for experiments, and then no privacy holds. The same goes for the
    sampling and the noise of record sums.

    With `min_records`, simulated clients withhold small cells of record sums as deployed sites do.
    """

    def __init__(
        self,
        executor: Executor,
        *,
        default_num_clients: int = 0,
        seed: int | None = None,
        noise_key: NoiseKey | None = None,
        min_records: int = 1,
    ) -> None:
        if not isinstance(executor, Executor):
            raise type_error(f"Expected an Executor but got {executor!r:.100}.")
        if default_num_clients < 0:
            raise ValueError(
                f"default_num_clients cannot be negative, but is {default_num_clients}."
            )
        self.executor = executor
        self.min_records = _checked_min_records(min_records)
        self.default_num_clients = default_num_clients
        self._fixed_key: bytes | None = None
        self._start(seed, noise_key)

    def derive(
        self,
        *,
        seed: int | None = None,
        noise_key: NoiseKey | None = None,
        min_records: int | None = None,
    ) -> ExecutionContext:
        """A context on the same executor, with another seed, that counts its calls from zero.

        Without a `noise_key` or `min_records` it keeps this context's.
        """
        derived = copy.copy(self)
        derived._start(seed, noise_key)
        if min_records is not None:
            derived.min_records = _checked_min_records(min_records)
        return derived

    @property
    def has_fixed_noise(self) -> bool:
        """Whether a `noise_key` was given, so that no privacy holds."""
        return self._fixed_key is not None

    def secret(self) -> bytes:
        """A key for private sampling: new from the operating system, unless the noise is fixed."""
        return self._noise_key(-1)

    def _start(self, seed: int | None, noise_key: NoiseKey | None) -> None:
        self._given_seed = seed
        self._calls = itertools.count()
        if noise_key is not None and (key := _hashed(noise_key)) != self._fixed_key:
            self._fixed_key = key
            _log.warning(
                "noise_key is fixed, so the noise can be repeated and no privacy holds. "
                "Leave it out for anything but an experiment."
            )

    def _seed(self, call: int) -> Array:
        # One that was drawn only once would be repeated by every forked process.
        text = secrets.token_hex() if self._given_seed is None else str(self._given_seed)
        return seeds.mix(seeds.from_text(text), call)

    def _noise_key(self, call: int) -> bytes:
        if self._fixed_key is None:
            return secrets.token_bytes(noise.KEY_BYTES)
        return hashlib.sha256(self._fixed_key + f"{self._given_seed} {call}".encode()).digest()

    def invoke(self, computation: Computation, argument: Any) -> Any:
        body, signature = closed_body(computation), computation.type_signature
        if contains(signature.result, FunctionType):
            raise type_error(
                f"{body.name} returns a function, which cannot be a result in Python.",
                "Call it from another federated computation.",
            )
        if signature.parameter is not None and contains(signature.parameter, FunctionType):
            return _call_with_functions(computation, signature.parameter, argument)
        with section(body.name):
            return self._call(body, argument)

    def invoke_round(
        self,
        computation: Computation,
        argument_for: Callable[[Sequence[str]], Any],
        turnout: Turnout,
    ) -> Any:
        """Apply a computation to the argument for a turnout's clients, without those that fail."""
        # Every attempt has the same seed, or one client's failure would change all the others.
        body, call = closed_body(computation), next(self._calls)
        with section(body.name):
            return turnout.run(lambda: self._call(body, argument_for(turnout.left), call, turnout))

    def _call(
        self,
        body: nodes.Body,
        argument: Any,
        call: int | None = None,
        turnout: Turnout | None = None,
    ) -> Any:
        signature = body.type_signature
        for inner in nodes.bodies_in(body) if forks.has_inherited() else ():
            if isinstance(inner, Leaf):
                forks.check_runtime(inner.kind)
        if self.executor.unsupported:  # It may be one that never compiles, and so never checks.
            self.executor.check(plan_of(body))
        call = next(self._calls) if call is None else call
        seed, embedded, executor = self._seed(call), None, self.executor
        cohort = Cohort(seed=None if self._given_seed is None else seed)
        if signature.parameter is not None:
            with section("check arguments"):
                value = from_python(argument, signature.parameter, cohort)
            executor = self._executor_for(cohort)
            embedded = executor.create_value(value, signature.parameter)
        if self.has_fixed_noise and getattr(executor, "draws_noise_key", False):
            problem = "A federation's server draws the noise itself, so noise_key cannot be fixed."
            raise ValueError(explain(problem, "Leave it out, or run the experiment in simulation."))
        if cohort.count is None:
            cohort.count = self.default_num_clients
        fields = body, cohort.ids(), seed, self._noise_key(call)
        # Any other executor may copy its invocation, and would then record failures in the copy.
        if turnout is not None and isinstance(executor, KeepsTurnout):
            invocation: Invocation = RoundInvocation(*fields, turnout, min_records=self.min_records)
        else:
            invocation = Invocation(*fields, min_records=self.min_records)
        result = executor.create_call(executor.create_value(invocation, signature), embedded)
        with section("copy results"):
            return to_python(result.compute(), signature.result, cohort)

    def _executor_for(self, cohort: Cohort) -> Executor:
        """The executor for a call. A call with handles runs on the server that they belong to."""
        if cohort.roster is not None and cohort.keys is None:
            raise type_error(
                "A list of handles does not say whose they are.",
                "Pass server.clients itself, or server.clients.of(ids).",
            )
        if cohort.roster is not None:
            return cohort.roster.executor
        if cohort.has_handles and not isinstance(self.executor, ReachesClients):
            raise type_error(
                "The clients' states are on their own machines, where this call cannot reach.",
                "Pass server.clients as the data, or run it on server.executor.",
            )
        return self.executor


def set_default_executor(executor: Executor) -> None:
    """Run computations on this executor from now on, in every thread."""
    set_default_context(ExecutionContext(executor))


def _checked_min_records(count: int) -> int:
    if operator.index(count) < 1:
        raise ValueError(f"min_records must be at least 1, but is {count}.")
    return operator.index(count)


def _hashed(key: NoiseKey) -> bytes:
    if isinstance(key, bool) or not isinstance(key, numbers.Integral | str | bytes):
        raise type_error(
            f"Expected an int, str or bytes as noise_key but got {type(key).__name__}."
        )
    return hashlib.sha256(key if isinstance(key, bytes) else str(key).encode()).digest()


def _call_with_functions(computation: Computation, parameter: Type, argument: Any) -> Any:
    """Executors take no functions as arguments, so those are bound in a new computation."""
    data: list[tuple[Type, Any]] = []

    def separate(declared: Type, given: Any) -> Any:
        if isinstance(declared, FunctionType):
            return lambda _: given
        if isinstance(declared, StructType) and contains(declared, FunctionType):
            fields = [
                separate(*pair)
                for pair in zip(declared, struct_members(given, declared), strict=True)
            ]
            return lambda values: tuple(field(values) for field in fields)
        data.append((declared, given))
        return operator.itemgetter(len(data) - 1)

    rebuild = separate(parameter, argument)
    bound = federated_computation(
        lambda values: computation(rebuild(values)), StructType([declared for declared, _ in data])
    )
    return bound(tuple(given for _, given in data))
