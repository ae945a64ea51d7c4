"""Any bytes give a report or a `FormatError`, and a computation or a `PolicyError`.

An input is a `Module`. It gets a sound envelope, which would otherwise stop every mutation.
"""

import contextlib
import hashlib
import sys

import atheris
import harness
import tensorflow as tf
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["fedcontract"], enable_loader_override=False):
    import fedcontract as fc
    from fedcontract import audit
    from fedcontract.ir import computation_pb2 as pb
    from fedcontract.ir.arithmetic import OPERATIONS
    from fedcontract.ir.intrinsics import RULES
    from fedcontract.tensorflow import leaf  # noqa: F401 (instrumented here, loaded later)
    from fedcontract.tensorflow.stored import ops
    from fedcontract.torch import graph_pb2
    from fedcontract.torch import leaf as torch_leaf  # noqa: F401

sys.path.append(str(harness.ROOT / "tests"))
from torch_leaves import mutations

POLICY = audit.Policy.open(extra_ops=[], python_leaves=["*"])
DTYPES = ["bool", "str", "int32", "int64", "uint64", "bfloat16", "float16", "float32", "complex64"]
WORDS = [*OPERATIONS, *RULES, *DTYPES * 4, "", "python", "tensorflow", "torch", "client_states"]
GRAPH_WORDS = [*ops.REACH, *["arg0", "result0", "effects", "f0", "f1", "n0", "n1", "^n2"] * 60]


def enveloped(module):
    message = fc.framework.serialize_computation(fc.federated_computation(lambda: 0))
    message.module, message.module_size = module, len(module)
    message.module_sha256 = hashlib.sha256(module).digest()
    return message.SerializeToString()


def check(module):
    for data in (module, enveloped(module)):
        with contextlib.suppress(fc.framework.FormatError):
            report = audit.report(data)
            assert "\x1b" not in str(report) + report.to_json() + report._repr_html_()
        with contextlib.suppress(audit.PolicyError):
            audit.admit(POLICY, data)


def mutated_payload(stored, choices):
    if stored.kind != "torch":
        graph = tf.compat.v1.GraphDef.FromString(stored.payload)
        harness.mutate_message(graph, choices, GRAPH_WORDS)
        return graph
    payload = graph_pb2.Payload.FromString(stored.payload)
    if choices.random() < 0.6:
        mutations.mutate(payload, choices)
    else:
        harness.mutate_message(payload, choices, [*mutations.OPS, *DTYPES * 20])
    return payload


def mutate(data, choices):
    try:
        module = pb.Module.FromString(data)
        graphs = [x.leaf for x in module.functions if x.leaf.payload]
        if graphs and choices.random() < 0.6:
            stored = choices.choice(graphs)
            stored.payload = mutated_payload(stored, choices).SerializeToString()
        else:
            harness.mutate_message(module, choices, WORDS)
    except DecodeError:
        return None
    return module.SerializeToString()


def seeds():
    for path in sorted(harness.ROOT.glob("tests/engine/saved/*/*.pb")):
        yield pb.Computation.FromString(path.read_bytes()).module
    rows = fc.SequenceType({"x": (tf.float32, [2]), "y": tf.int32})
    count = fc.python_computation(lambda data: 0, rows, result=tf.int32, name="count")

    @fc.tf_computation(rows)
    def noisy(data):
        first = data.shuffle(3).map(lambda row: row["x"] + tf.random.normal([2]))
        return tf.cond(tf.random.uniform([]) < 0.5, lambda: next(iter(first)), lambda: tf.ones(2))

    @fc.federated_computation(*(fc.FederatedType(x, fc.CLIENTS) for x in (rows, tf.int32)))
    def stateful(data, client_states):
        least = fc.federated_broadcast(fc.federated_min(client_states))
        return {
            "stacked": fc.federated_map(lambda own: fc.sequence_stack(own).y, data),
            "late": fc.federated_which(
                fc.federated_map(lambda a, b: a < b, (least, client_states))
            ),
            "all": fc.federated_collect(client_states),
            "client_states": fc.federated_map(count, data),
        }

    for computation in (noisy, stateful, *mutations.seeds()):
        yield fc.framework.serialize_computation(computation).module


if __name__ == "__main__":
    harness.run("computation_file", check, seeds(), mutate)
