"""Any bytes as a payload give values or a `PayloadError`, and any task an answer or a refusal."""

import contextlib
import io

import atheris
import harness
import numpy as np
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["fedcontract"], enable_loader_override=False):
    import fedcontract as fc
    from fedcontract.deploy import failures, payloads
    from fedcontract.deploy import federation_pb2 as pb
    from fedcontract.deploy.contracts import Contract
    from fedcontract.deploy.participation.client_context import ClientContext, Rules
    from fedcontract.deploy.participation.participant import Participant
    from fedcontract.deploy.participation.states import StateError
    from fedcontract.deploy.secure.masker import Masker
    from fedcontract.tracing.computation import closed_body

LIMIT = 2**20
TYPES = [
    fc.TensorType(np.float32, None),
    fc.TensorType(np.str_, [None, None]),
    fc.SequenceType([fc.TensorType(np.bool_, [None]), np.complex64]),
]
VALUES = [np.ones([2, 3], "f4"), np.array([[b"a", b""]], object), [[[True], np.complex64(1j)]]]
REFUSALS = (failures.TaskRefused, payloads.PayloadError, fc.audit.PolicyError, StateError)


@fc.federated_computation(fc.FederatedType(np.int32, fc.CLIENTS))
def total(numbers):
    return fc.federated_secure_sum(numbers, 9), fc.federated_sum(numbers)


CONTRACT = Contract.of(closed_body(total))
SUM = pb.SumId(contract=CONTRACT.sha256, call="call")
PEERS = [Masker(SUM, name, None).keys() for name in "bc"]
WORK = pb.Work(
    contract=SUM.contract,
    call=SUM.call,
    bindings=[{"data": {}}],
    exchange=CONTRACT.messages[0],
    cohort_size=3,
    letters={"sealed": dict.fromkeys("bc", bytes(82))},
)
TASKS = [
    pb.Task(advertise=SUM),
    pb.Task(share={"sum": SUM, "cohort_size": 3, "neighbours": PEERS}),
    pb.Task(work=WORK),
    pb.Task(unmask={"sum": SUM, "survivors": ["a", "b"], "dropped": ["c"], "survivor_count": 2}),
]
DOWN = [slot.type for slot in CONTRACT.plan.exchanges[0].down]
PAYLOAD, FAILURE = len(TASKS), len(TASKS) + 1


def encoded(values, types):
    return bytes(payloads.encode(values, types, LIMIT))


BOUNDS = encoded([np.full(x.shape, 9, x.dtype) for x in DOWN], DOWN)


def answer_all(tasks):
    """A client takes the four steps of a secure sum."""
    rules = Rules.fixed(fc.audit.Policy(), 7)
    context = ClientContext.open(
        None, "a", lambda: rules, policy=rules.policy, max_payload_bytes=LIMIT
    )
    client = Participant(context, pb.Study(), lambda _: CONTRACT.file)
    for task in tasks:
        client.answer(task, lambda _: io.BytesIO(BOUNDS))


def check(data):
    """The first byte says what the rest is: one of the four tasks, a payload or a failure."""
    kind, rest = data[0] % (FAILURE + 1) if data else 0, data[1:]
    if kind == PAYLOAD:
        with contextlib.suppress(payloads.PayloadError):
            values = payloads.decode(io.BytesIO(rest), TYPES)
            assert encoded(values, TYPES) == rest
    elif kind == FAILURE:
        with contextlib.suppress(DecodeError):
            assert "\x1b" not in str(
                failures.blamed(failures.from_message(pb.Failure.FromString(rest)))
            )
    else:
        with contextlib.suppress(DecodeError, *REFUSALS):
            answer_all([*TASKS[:kind], pb.Task.FromString(rest), *TASKS[kind + 1 :]])


def mutate(data, choices):
    kind = data[0] % (FAILURE + 1) if data else PAYLOAD
    if kind == PAYLOAD:
        return None
    try:
        message = (pb.Failure if kind == FAILURE else pb.Task).FromString(data[1:])
    except DecodeError:
        return None
    harness.mutate_message(message, choices, ["a", "b", "c", "call", "\x1b[2J", "PolicyError"])
    return data[:1] + message.SerializeToString()


if __name__ == "__main__":
    answer_all(TASKS)
    seeds = [task.SerializeToString() for task in TASKS]
    seeds += [encoded(VALUES, TYPES), pb.Failure(type="KeyError", message="a").SerializeToString()]
    harness.run("messages", check, [bytes([n]) + seed for n, seed in enumerate(seeds)], mutate)
