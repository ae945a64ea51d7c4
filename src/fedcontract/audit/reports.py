"""The report on a computation, made from its file without loading a leaf into any runtime."""

from __future__ import annotations

import hashlib
import os
import pathlib

from fedcontract.audit.columns import AnySchema, columns_read
from fedcontract.audit.proof import prove
from fedcontract.audit.unrolling import check_unrolled_size
from fedcontract.audit.views import Op, PythonFunction, Report
from fedcontract.compiler.disclosure.crossings import place_named, stages_of
from fedcontract.compiler.disclosure.noise import draws_noise
from fedcontract.compiler.plan import Block, Plan
from fedcontract.compiler.staging import plan_of
from fedcontract.escaping import as_word
from fedcontract.ir import computation_pb2, files, nodes
from fedcontract.ir.leaves import Leaf
from fedcontract.python.leaf import PythonLeaf
from fedcontract.tracing.computation import Computation, serialize_computation


def report(
    computation: Computation | computation_pb2.Computation | bytes | str | os.PathLike[str],
    *,
    schema: AnySchema | None = None,
) -> Report:
    """The report on a computation, on the bytes of its file, or on the file at a path.

    With a study's `schema`, its columns are the table's, and not `x` and `y`.
    Raises `framework.FormatError` if the file is damaged or ill-typed.

    >>> @fc.federated_computation(fc.FederatedType((np.int32, [250]), fc.CLIENTS))
    ... def histogram(counts):
    ...     return fc.federated_sum(counts)
    >>> (upload,) = fc.audit.report(histogram).uploads
    >>> upload.name, upload.how, upload.type, upload.bytes
    ('argument', 'sum', 'int32[250]', 1000)
    """
    if isinstance(computation, bytes | bytearray | memoryview):
        data = bytes(computation)
    elif isinstance(computation, str | os.PathLike):
        data = files.contents(pathlib.Path(computation))
    elif isinstance(computation, computation_pb2.Computation):
        data = computation.SerializeToString()
    else:
        data = serialize_computation(computation).SerializeToString()
    return examine(data, schema)[1]


def examine(data: bytes, schema: AnySchema | None = None) -> tuple[nodes.Body, Report]:
    """The computation in a file, with its leaves not yet verified, and the report on it."""
    body = files.decode(data)
    with files.reading():
        leaves = [each for each in nodes.bodies_in(body) if isinstance(each, Leaf)]
        ops = {leaf: leaf.ops() for leaf in leaves}
        check_unrolled_size(body)
        plan = plan_of(body)
    at_clients = _leaves_at_clients(plan)
    places = {leaf: f"{as_word(leaf.name)}, which no client runs" for leaf in leaves} | at_clients
    return body, Report(
        name=body.name,
        sha256=hashlib.sha256(data).hexdigest(),
        stages=stages_of(plan),
        draws_noise=draws_noise(plan),
        columns=columns_read(plan, schema),
        client_state=tuple(str(slot.type) for slot in plan.state.results),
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
            if isinstance(leaf, PythonLeaf)
        ),
        proof=prove(plan),
    )


def _leaves_at_clients(plan: Plan) -> dict[Leaf, str]:
    """Each leaf that a client runs, with its first place. Aggregates' leaves run at the server."""
    places: dict[Leaf, str] = {}
    for number, exchange in enumerate(plan.exchanges, 1):
        for step in Block((), exchange.stage.local, ()).all_steps():
            if isinstance(step.op, Leaf) and step.op not in places:
                places[step.op] = f"stage {number}, {place_named(step.origin.names)}"
    return places
