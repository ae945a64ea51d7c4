"""The parts of a round, other than its aggregator: what each takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from fedcontract.ir.intrinsics import member_at
from fedcontract.templates.processes import (
    IterativeProcess,
    MeasuredProcessOutput,
    check_placed,
    output_of,
    parameters_of,
)
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import CLIENTS, SERVER, Placement, StructType
from fedcontract.types.mismatch import expect, mismatch


class ClientResult(NamedTuple):
    """What a client hands to the aggregator."""

    update: Any
    update_weight: Any


class ClientWorkOutput(NamedTuple):
    """A `MeasuredProcessOutput` with further fields for the round. An unused field stays `()`.

    - `skip`, a bool at the server: leave the state as it is. By default, if no client has weight.
    - `non_trainable`, at the server: what to add to each non-trainable weight, or `()` for one.
    - `client_states` and `client_reports`, at the clients: returned by the round as they are.
    """

    state: Any
    result: Any
    measurements: Any
    skip: Any = ()
    non_trainable: Any = ()
    client_states: Any = ()
    client_reports: Any = ()


class DistributionProcess(IterativeProcess):
    """A process whose `next(state, weights@SERVER)` puts the weights at the clients."""

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        _check(self, [SERVER], CLIENTS, MeasuredProcessOutput)


class ClientWorkProcess(IterativeProcess):
    """A process whose `next(state, weights@CLIENTS, data@CLIENTS)` gives `ClientResult`s.

    It returns a `MeasuredProcessOutput` or a `ClientWorkOutput`. With `initialize_client_fn`, it
    also takes the clients' states. `settings` become those of the `LearningProcess`.
    """

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        *,
        initialize_client_fn: Computation | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        self.initialize_client, self.settings = initialize_client_fn, dict(settings or {})
        count = 2 if initialize_client_fn is None else 3
        output = _check(self, [CLIENTS] * count, CLIENTS, MeasuredProcessOutput, ClientWorkOutput)
        result = member_at(CLIENTS, output["result"], "the result of a ClientWorkProcess")
        if not isinstance(result, StructType) or result.field_names != ClientResult._fields:
            way_out = "Return federated_zip(ClientResult(update, update_weight)) as the result."
            raise mismatch(
                "{<update,update_weight>}@CLIENTS", output["result"], "as the result", way_out
            )


class FinalizerProcess(IterativeProcess):
    """A process whose `next(state, weights@SERVER, update@SERVER)` gives the new weights.

    `settings` become those of the `LearningProcess`.
    """

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        *,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        self.settings = dict(settings or {})
        output = _check(self, [SERVER, SERVER], SERVER, MeasuredProcessOutput)
        expect(parameters_of(self)[1], output["result"], "as the result of a FinalizerProcess")


def _check(
    process: IterativeProcess, takes: list[Placement], gives: Placement, *outputs: type[NamedTuple]
) -> StructType:
    name, (state, *parameters) = type(process).__name__, parameters_of(process)
    member_at(SERVER, state, f"the state of a {name}")
    if len(parameters) != len(takes):
        wanted = ",".join(f"T@{placement}" for placement in takes)
        raise mismatch(
            f"<state@SERVER,{wanted}>", parameters_of(process), f"as a {name}'s parameters"
        )
    for placement, parameter in zip(takes, parameters, strict=True):
        check_placed(placement, parameter, f"a parameter of a {name}")
    output = output_of(process, *outputs)
    check_placed(gives, output["result"], f"the result of a {name}")
    check_placed(SERVER, output["measurements"], f"the measurements of a {name}")
    return output
