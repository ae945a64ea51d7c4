"""The report on a computation, made from its file without loading a leaf into any runtime."""

from __future__ import annotations

import hashlib
import json
import os
import pathlib

import attrs

from fedcontract.audit import views
from fedcontract.audit.columns import columns_read
from fedcontract.audit.crossings import Crossing, Stage, stages_of
from fedcontract.audit.leaves import ops_of
from fedcontract.audit.unrolling import check_unrolled_size
from fedcontract.compiler.plan import Block, Plan
from fedcontract.compiler.staging import plan_of
from fedcontract.ir import computation_pb2, files, nodes
from fedcontract.ir.leaves import Leaf, Reach
from fedcontract.tracing.computation import Computation, serialize_computation
from fedcontract.types.algebra import StructType


@attrs.frozen
class Op:
    """An op that is not known to be pure, and the place of a leaf that has it."""

    name: str
    reach: Reach
    place: str


@attrs.frozen
class PythonFunction:
    """A function that each client must supply itself, and where it is first called."""

    name: str
    type: str
    place: str


@attrs.frozen(repr=False)
class Report:
    """What a computation discloses. It prints as text, and displays itself in a notebook."""

    name: str
    sha256: str
    stages: tuple[Stage, ...]
    columns: tuple[str, ...]
    client_state: tuple[str, ...]
    ops: tuple[Op, ...]
    python_leaves: tuple[PythonFunction, ...]

    @property
    def uploads(self) -> tuple[Crossing, ...]:
        """Every value that leaves a client, over all stages."""
        return tuple(value for stage in self.stages for value in stage.up)

    def to_json(self) -> str:
        """The report as a JSON object, with a key for each attribute and one for its `remarks`."""
        return json.dumps(attrs.asdict(self) | {"remarks": views.remarks_on(self)}, indent=2)

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return views.as_html(self)


def report(
    computation: Computation | computation_pb2.Computation | bytes | str | os.PathLike[str],
) -> Report:
    """The report on a computation, on the bytes of its file, or on the file at a path.

    Raises `framework.FormatError` if the file is damaged or ill-typed.

    >>> @fc.federated_computation(fc.FederatedType((np.int32, [250]), fc.CLIENTS))
    ... def histogram(counts):
    ...     return fc.federated_sum(counts)
    >>> (upload,) = fc.audit.report(histogram).uploads
    >>> upload.how, upload.type, upload.bytes
    ('sum', 'int32[250]', 1000)
    """
    return examine(_file_of(computation))[1]


def examine(data: bytes) -> tuple[nodes.Body, Report]:
    """The computation in a file, with its leaves not yet verified, and the report on it."""
    body = files.decode(data)
    with files.reading():
        leaves = [each for each in nodes.bodies_in(body) if isinstance(each, Leaf)]
        ops = {leaf: ops_of(leaf) for leaf in leaves}
        check_unrolled_size(body)
        plan = plan_of(body)
    kept, signature = plan.state, body.type_signature
    at_clients = _leaves_at_clients(plan)
    places = {leaf: f"{leaf.name}, which no client runs" for leaf in leaves} | at_clients
    return body, Report(
        name=body.name,
        sha256=hashlib.sha256(data).hexdigest(),
        stages=stages_of(plan, signature, kept),
        columns=columns_read(plan, signature.parameter or StructType([]), kept.parameters),
        client_state=tuple(str(slot.type) for slot in kept.results),
        ops=tuple(
            Op(name, reach, places[leaf])
            for leaf in leaves
            for name, reach in sorted(ops[leaf].items())
            # Old memory is shown only by running, and a site has none at the server.
            if reach != "pure" and (reach != "memory" or leaf in at_clients)
        ),
        python_leaves=tuple(
            PythonFunction(leaf.name, str(leaf.type_signature), place)
            for leaf, place in at_clients.items()
            if leaf.kind == "python"
        ),
    )


def _leaves_at_clients(plan: Plan) -> dict[Leaf, str]:
    """Each leaf that a client runs, with its first place. The server accumulates, not a client."""
    places: dict[Leaf, str] = {}
    for number, stage in enumerate(plan.stages, 1):
        for step in Block((), stage.local, ()).all_steps():
            if isinstance(step.op, Leaf):
                places.setdefault(step.op, f"stage {number}, {step.origin}")
    return places


def _file_of(
    given: Computation | computation_pb2.Computation | bytes | str | os.PathLike[str],
) -> bytes:
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if isinstance(given, str | os.PathLike):
        return files.contents(pathlib.Path(given))
    if not isinstance(given, computation_pb2.Computation):
        given = serialize_computation(given)
    return given.SerializeToString()
