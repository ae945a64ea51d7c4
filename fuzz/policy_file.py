"""Any bytes as a policy's file give a policy that can judge a contract, or a `ValueError`."""

import contextlib
import tempfile
from pathlib import Path

import atheris
import harness

with atheris.instrument_imports(include=["fedcontract", "tomllib"], enable_loader_override=False):
    from fedcontract import audit

CONTRACT = (harness.ROOT / "tests/engine/saved/v1/custom_aggregate.pb").read_bytes()
FOLDER = tempfile.TemporaryDirectory()
SEED = f"""
hashes = ["{audit.report(CONTRACT).sha256}"]
max_upload_bytes = 1_000  # A comment.
max_rounds = 0x10
min_cohort = 3
max_epsilon = 3
delta = 1e-6
min_records = 5
only_record_sums = false
allow_as_is = false
allow_custom_aggregates = true
allow_variable_size = false
require_secure_aggregation = false
columns = ['data', "\\u00e9"]
python_leaves = []
extra_ops = ["PrintV2"]
"""
VALUES = ["[", "{a=", "[{a=", "9", "1.", '"', "a.", "1979-05-27T07:32:00", "-", "0x", "f"]


def check(data):
    path = Path(FOLDER.name, "policy.toml")
    path.write_bytes(data)
    try:
        policy = audit.Policy.from_toml(path)
    except ValueError as error:
        if str(error).startswith("Cannot read the policy") and str(error).isprintable():
            return
        raise
    repr(policy)
    with contextlib.suppress(audit.PolicyError):
        audit.admit(policy, CONTRACT)


def mutate(data, choices):
    """Repeat a piece of syntax, which finds the limits of nesting and of numbers."""
    if choices.random() < 0.9:
        return None
    key, _, rest = data.rpartition(b"= ") if choices.random() < 0.5 else data.partition(b"= ")
    piece = choices.choice(VALUES).encode() * choices.choice([1, 2, 100, 5000])
    return key + b"= " + choices.choice([b"", b"0x"]) + piece + rest


if __name__ == "__main__":
    harness.run("policy_file", check, [SEED.encode(), b"max_rounds = 1"], mutate)
