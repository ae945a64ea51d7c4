"""A training as data, and the way back from that data to a call of `simulation.train`."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.aggregators.building import is_secure
from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.compiler.staging import plan_of
from fedcontract.data.schema import Schema
from fedcontract.deploy import studies_pb2 as pb
from fedcontract.deploy.protocol import checked_id, checked_name
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.local import LocalExecutor
from fedcontract.executors.remote import Attendance, Remote, Roster
from fedcontract.ir import nodes
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.guarantees import Guarantee
from fedcontract.simulation.history import History
from fedcontract.simulation.ledgers import Ledger
from fedcontract.simulation.sampling import check_draws
from fedcontract.simulation.training import train
from fedcontract.tracing.computation import Computation, serialize_computation
from fedcontract.tracing.context import use_context
from fedcontract.types.algebra import Type
from fedcontract.types.parts import bytes_of, part_types
from fedcontract.types.source import type_error

# The contracts of a process, in the order in which they travel. The last is optional.
_PARTS = ("initialize", "next", "get_model_weights", "set_model_weights", "initialize_client")
_OF_TRAIN = (
    "rounds",
    "clients_per_round",
    "sampling",
    "sampling_rate",
    "seed",
    "batch_size",
    "shuffle",
    "evaluate_every",
    "raise_if_all_fail",
    "delta",
    "max_epsilon",
)
_COUNTS = ("rounds", "keep_every", "evaluate_every", "batch_size", "clients_per_round")
# What a file takes beyond its arrays' data, and a round's line beyond its sites' ids.
_FILE_BYTES, _ARRAY_BYTES, _ROUND_BYTES = 4096, 512, 1024
_CHECKPOINTS_AT_ONCE = 3
_LARGEST_HEAD = 4_000_000  # It travels in one message.

Admit = Callable[[bytes, Schema | None], nodes.Body]


def packed(
    process: LearningProcess,
    evaluation: LearningProcess | None,
    schema: Schema | None,
    privacy_spent: Ledger | None,
    **arguments: Any,
) -> tuple[pb.Training, list[bytes]]:
    """A training as a message and its contracts' files. It raises what the server would."""
    processes = {"process": process} | ({} if evaluation is None else {"evaluation": evaluation})
    for role, given in processes.items():
        if not isinstance(given, LearningProcess):
            raise type_error(f"Expected a LearningProcess as the {role} but got {given!r:.100}.")
    if not isinstance(schema, Schema | None):
        way_out = "For a file, pass fc.Schema.from_toml(path)."
        raise type_error(f"Expected a Schema but got {schema!r:.100}.", way_out)
    _check_arguments(arguments)
    training = pb.Training(
        **arguments,
        weight_names=process.weight_names.to_json(),
        schema="" if schema is None else schema.to_json(),
        privacy_spent="" if privacy_spent is None else json.dumps(privacy_spent),
    )
    # Only this process can know that it has spent privacy on the first weights.
    spent = Recipe(training, process, evaluation, schema).rehearse().privacy_spent
    training.privacy_spent = json.dumps(spent) if Guarantee.of(process).holds else ""
    files = []
    for role, given in processes.items():
        contracts = filter(None, (getattr(given, part) for part in _PARTS))
        own = [serialize_computation(contract).SerializeToString() for contract in contracts]
        getattr(training, role).CopyFrom(_described(given, map(len, own)))
        files += own
    if (size := training.ByteSize()) > _LARGEST_HEAD:
        raise ValueError(
            f"The schema, the sites and the weights' names have {size:,} bytes, "
            f"and may have {_LARGEST_HEAD:,}."
        )
    return training, files


def _described(process: LearningProcess, sizes: Iterable[int]) -> pb.Process:
    return pb.Process(
        contract_bytes=sizes,
        privacy=None if process._claim is None else attrs.asdict(process._claim),
        release_statistics=process._is_released["metrics"],
        release_reports=process._is_released["client_reports"],
    )


def contract_sizes(training: pb.Training) -> dict[str, int]:
    """The size of each of a training's contracts, in order, by a name such as `process.next`."""
    sizes: dict[str, int] = {}
    for role in ("process", "evaluation")[: 1 + training.HasField("evaluation")]:
        given = getattr(training, role).contract_bytes
        if len(given) not in (len(_PARTS) - 1, len(_PARTS)):
            raise ValueError(f"The {role} has {len(given)} contracts, but needs {_PARTS}.")
        sizes |= {f"{role}.{part}": size for part, size in zip(_PARTS, given, strict=False)}
    return sizes


def _check_arguments(given: Mapping[str, Any]) -> None:
    """Refuse those of a training's plain arguments that `train` does not check, or only later."""
    checked_name(given["name"])
    for name in ("data_set", "evaluation_data_set"):
        if given[name] != "":
            checked_name(given[name])
    for name in (*_COUNTS, "min_clients"):
        value = given[name]
        if value is not None and not (hasattr(value, "__index__") and 1 <= value < 2**32):
            raise ValueError(f"{name} is a whole number from 1 up to 2**32, not {value!r:.100}.")
    if given["sampling"] not in ("uniform", "poisson"):
        raise ValueError(f'sampling is "uniform" or "poisson", not {given["sampling"]!r:.100}.')
    if not (hasattr(given["seed"], "__index__") and abs(given["seed"]) < 2**63):
        raise ValueError(f"seed is a whole number below 2**63, not {given['seed']!r:.100}.")
    if given["quorum"] is not None and not 0 < given["quorum"] <= 1:
        raise ValueError(f"quorum is a share, above 0 and up to 1, not {given['quorum']}.")
    if not 0 < given["delta"] < 1:
        raise ValueError(f"delta is above 0 and below 1, not {given['delta']}.")
    if given["max_epsilon"] is not None and not given["max_epsilon"] > 0:
        raise ValueError(f"max_epsilon is above 0, not {given['max_epsilon']}.")
    if (sites := set(map(checked_id, given["sites"]))) and len(sites) < (given["min_clients"] or 0):
        raise ValueError(f"min_clients is {given['min_clients']}, but sites names {len(sites)}.")


def arguments_in(training: pb.Training) -> dict[str, Any]:
    """A training's fields by name, with None for an optional one that is left out."""
    fields = training.DESCRIPTOR.fields
    unset = {x.name: None for x in fields if x.has_presence and not training.HasField(x.name)}
    return {x.name: getattr(training, x.name) for x in fields} | unset


@attrs.frozen(eq=False)
class Recipe:
    """A training's processes and arguments."""

    training: pb.Training
    process: LearningProcess
    evaluation: LearningProcess | None
    schema: Schema | None

    @classmethod
    def rebuilt(cls, training: pb.Training, read: Callable[[str], bytes], admit: Admit) -> Recipe:
        """The recipe whose contracts are read by their names, each of which must be admitted."""
        _check_arguments(arguments_in(training))
        schema = Schema.from_json(training.schema) if training.schema else None
        contracts = {}
        for name in contract_sizes(training):
            try:
                body = admit(read(name), schema if name.endswith(".next") else None)
            except Exception as error:
                error.add_note(f"The contract is {name}.")
                raise
            contracts[name] = Computation(body)

        def process_of(role: str, **more: Any) -> LearningProcess:
            own: pb.Process = getattr(training, role)
            noise = own.privacy.noise_multiplier, own.privacy.clients_per_round, own.privacy.clip
            return LearningProcess(
                *(contracts[f"{role}.{part}"] for part in _PARTS[:-1]),
                initialize_client_fn=contracts.get(f"{role}.{_PARTS[-1]}"),
                privacy=GaussianMechanism(*noise) if own.HasField("privacy") else None,
                release_statistics=own.release_statistics,
                release_reports=own.release_reports,
                **more,
            )

        process = process_of("process", weight_names=WeightNames.from_json(training.weight_names))
        evaluation = process_of("evaluation") if training.HasField("evaluation") else None
        return cls(training, process, evaluation, schema)

    def train(self, sites: Roster, held_out: Roster, **more: Any) -> History:
        """Call `simulation.train`."""
        given = arguments_in(self.training)
        arguments = {name: given[name] for name in _OF_TRAIN}
        if self.evaluation is not None:
            arguments |= {"evaluation": self.evaluation, "evaluation_data": held_out}
        if self.training.privacy_spent:
            arguments["privacy_spent"] = json.loads(self.training.privacy_spent)
        with use_context(ExecutionContext(sites.executor)):
            return train(self.process, sites, **arguments | more, progress=False)

    def rehearse(self) -> History:
        """Raise now what can be known to fail later. It returns the history before round 1."""
        nobody = _Nobody()
        history = self.train(nobody, nobody, rounds=0)
        self.process.weight_names.check(self._weights_type)
        if (evaluation := self.evaluation) is not None:
            taken = evaluation.get_model_weights.type_signature.result
            if not taken.is_assignable_from(self._weights_type):
                raise TypeError(
                    f"The evaluation is of another model: it takes the weights {taken!s:.300}, "
                    f"and the process has {self._weights_type!s:.300}."
                )
            if evaluation.initialize_client and not self.process.initialize_client:
                raise TypeError("The evaluation reads clients' states, but the process keeps none.")
        return history

    def check_cohorts(self, population: int, fewest: int) -> None:
        """Refuse a training that would be likely to fail on a server with this `min_cohort`."""
        given = self.training
        is_poisson = given.sampling == "poisson" or given.HasField("sampling_rate")
        size = 0 if is_poisson else given.clients_per_round
        for name, count in ("sites", len(set(given.sites))), ("clients_per_round", size):
            if 0 < count < fewest:
                raise ValueError(f"The server's min_cohort is {fewest}, but {name} gives {count}.")
        rate = given.sampling_rate or given.clients_per_round / max(population, 1)
        may_be_empty = not given.raise_if_all_fail and self.process.privacy is None
        if is_poisson and not may_be_empty:
            check_draws(population, rate, given.rounds, fewest, is_secure=is_secure(self.process))

    def foreseen_bytes(self, sites: Collection[str]) -> int:
        """About how many bytes the study will have stored when it is finished."""
        training, weights = self.training, part_types(self._weights_type)
        frozen = _size(slot.type for slot in plan_of(self.process.next.body).frozen)
        (state_type,) = self.process.state_type.children()
        state, model = (
            max(_size(parts) - frozen, 0) + _ARRAY_BYTES * len(parts) + _FILE_BYTES
            for parts in (part_types(state_type), weights)
        )
        models = training.rounds // training.keep_every + 3  # Also the first, and the last two.
        line = _ROUND_BYTES + sum(len(json.dumps(site)) + 2 for site in sites)
        uploaded = sum(contract_sizes(training).values()) + training.ByteSize()
        growing = models * model + training.rounds * line
        return uploaded + 2 * frozen + _CHECKPOINTS_AT_ONCE * state + growing

    @property
    def _weights_type(self) -> Type:
        return self.process.get_model_weights.type_signature.result


def _size(parts: Iterable[Type]) -> int:
    return sum(bytes_of(part) or 0 for part in parts)


class _Nobody(Roster):
    """A federation with no site, on which `train` checks its arguments as it does on a real one."""

    cuts_batches = True

    def __init__(self) -> None:
        self.executor = LocalExecutor()

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def whole(self, present: Collection[str] | None = None) -> dict[str, Remote]:
        return {}

    def absent(self, present: Collection[str] | None = None) -> Mapping[str, str]:
        return {}

    def columns(self) -> Mapping[str, Sequence[str]]:
        return {}

    def hold_to(self, columns: Mapping[str, Sequence[str]]) -> None:
        pass

    def expect(self, client_ids: Iterable[str]) -> None:
        pass

    def ready(self) -> list[str]:
        return []

    def attendance(self) -> Attendance:
        return Attendance()
