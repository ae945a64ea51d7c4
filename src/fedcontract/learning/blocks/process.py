"""A learning algorithm as a process."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.ir.intrinsics import member_at
from fedcontract.learning.blocks.coverage import Coverage, coverage_of
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.models.roles import with_same_roles
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.templates.processes import IterativeProcess, check_placed, output_of, parameters_of
from fedcontract.tracing.computation import Computation, closed_body
from fedcontract.tracing.federated import federated_computation
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, FunctionType, StructType, Type
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.values import infer_type


class LearningAlgorithmState(NamedTuple):
    """The model's weights, and the state of each part of the round."""

    global_model_weights: Any
    distributor: Any
    client_work: Any
    aggregator: Any
    finalizer: Any


class LearningProcessOutput(NamedTuple):
    """What a round returns."""

    state: Any
    metrics: Any


class LearningProcessOutputWithClients(NamedTuple):
    """What a round returns if clients keep state or send reports. An unused field is `()`."""

    state: Any
    metrics: Any
    client_states: Any
    client_reports: Any


class LearningProcess(IterativeProcess):
    """A process whose `next(state, client_data)` returns a `LearningProcessOutput`.

    `get_model_weights(state)` and `set_model_weights(state, weights)` are local computations.

    If clients keep state between rounds, `initialize_client()` gives a new client's, and `next`
    takes each client's as a third argument and returns a `LearningProcessOutputWithClients`.
    Otherwise `initialize_client` is None.

    What is private is worked out from `next`. The keyword `privacy` only says what its
    `federated_noise` amounts to, if no factory has. `release_statistics` asks that a private run
    record the metrics and reports that have no noise, and `release_reports` the reports alone.

    `settings` names what the process was built with, such as `{"client_rate": 0.1}`. A checkpoint
    compares them, also after an upgrade, when the contract's code is no longer comparable.

    `weight_names` are what `save_model` calls the weights: by default, the paths of their type.
    """

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        get_model_weights: Computation,
        set_model_weights: Computation,
        *,
        initialize_client_fn: Computation | None = None,
        privacy: GaussianMechanism | None = None,
        release_statistics: bool = False,
        release_reports: bool = False,
        settings: Mapping[str, Any] | None = None,
        weight_names: WeightNames | None = None,
    ) -> None:
        self._claim, self.settings = privacy, dict(settings or {})
        self._is_released = {
            "metrics": release_statistics,
            "client_reports": release_statistics or release_reports,
        }
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        state = member_at(SERVER, self.state_type, "the state of a LearningProcess")
        parameters = parameters_of(self)
        if len(parameters) != (2 if initialize_client_fn is None else 3):
            wanted = "state@SERVER,{data}@CLIENTS" + ",{state}@CLIENTS" * bool(initialize_client_fn)
            raise mismatch(f"<{wanted}>", parameters, "as the parameters of next")
        check_placed(CLIENTS, parameters[1], "the data of a LearningProcess")
        plain = [LearningProcessOutput] if initialize_client_fn is None else []
        output = output_of(self, *plain, LearningProcessOutputWithClients)
        check_placed(SERVER, output["metrics"], "the metrics of a LearningProcess")
        if initialize_client_fn is not None:
            own = member_at(CLIENTS, parameters[2], "the client states of a LearningProcess")
            expect(
                FunctionType(None, own),
                closed_body(initialize_client_fn).type_signature,
                "for initialize_client",
            )
            expect(parameters[2], output["client_states"], "from next, as the client states")

        getter, setter = (
            closed_body(fn).type_signature for fn in (get_model_weights, set_model_weights)
        )
        expect(FunctionType(state, getter.result), getter, "for get_model_weights")
        expect(
            FunctionType(StructType([state, getter.result]), state), setter, "for set_model_weights"
        )
        self._getter, self._setter = get_model_weights, set_model_weights
        self.initialize_client = initialize_client_fn
        self.weight_names = weight_names or WeightNames.of_type(getter.result)

    @functools.cached_property
    def _coverage(self) -> Coverage:
        return coverage_of(self.next, self._claim)

    @property
    def privacy(self) -> GaussianMechanism | None:
        """The mechanism that covers a round's new state, or None if the round is not private."""
        return self._coverage.mechanism

    @property
    def why_not_private(self) -> str:
        """Why a process with noise or a claim of privacy is not private. It is empty otherwise."""
        return self._coverage.gap

    @property
    def withheld(self) -> tuple[str, ...]:
        """The paths of a private round's results that have no noise, and were not asked for."""
        return tuple(x for x in self._coverage.exact if not self._is_released[x.split("/")[0]])

    @property
    def get_model_weights(self) -> Computation:
        """The computation from a state to its model's weights."""
        return self._getter

    @property
    def set_model_weights(self) -> Computation:
        """The computation from a state and weights to the state with those weights."""
        return self._setter

    def save_model(self, source: Any, path: str | os.PathLike[str]) -> Path:
        """Save the model of a `History`, a state or `ModelWeights`, for its framework to open.

        That is a `.weights.h5` file for Keras, and a `.safetensors` file for any other model. The
        suffix is added if `path` has none, and the whole path is returned.
        """
        path, getter = self.weight_names.path_for(path), self._getter.type_signature
        if hasattr(source, "rounds") and hasattr(source, "weights"):
            weights = source.weights
        elif isinstance(source, ModelWeights) and getter.parameter != getter.result:
            weights = source
        else:
            weights = self._getter(source)
        expect(getter.result, infer_type(weights), "as the weights of this process's model")
        self.weight_names.write(path, weights)
        return path


def round_output(state: Any, metrics: Any, client_states: Any, client_reports: Any) -> Any:
    """What a round returns. It has the last two fields only if one of them is given."""
    if is_given(client_states) or is_given(client_reports):
        return LearningProcessOutputWithClients(state, metrics, client_states, client_reports)
    return LearningProcessOutput(state, metrics)


def is_given(field: Any) -> bool:
    """Whether an optional field of an output is other than `()`, traced or not."""
    return bool(getattr(field, "type_signature", StructType([])) != StructType([]))


def weight_accessors(
    state_type: FederatedType, weights_type: Type, state_class: type = LearningAlgorithmState
) -> tuple[Computation, Computation]:
    """`get_model_weights` and `set_model_weights` for a state that starts with the weights."""

    def get_model_weights(state: Any) -> Any:
        return state[0]

    def set_model_weights(state: Any, model_weights: Any) -> Any:
        return state_class(with_same_roles(model_weights, state[0]), *list(state)[1:])

    return (
        federated_computation(get_model_weights, state_type.member),
        federated_computation(set_model_weights, state_type.member, weights_type),
    )
