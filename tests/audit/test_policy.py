"""A policy refuses what breaks one of its rules, and says which rule and where."""

import pickle

import numpy as np
import pytest
from engine import samples
from engine.helpers import F32, I32, clients, edited, saved

import fedcontract as fc
from fedcontract.audit import Policy, PolicyError, admit
from fedcontract.audit.admission import admit_round, admit_upload

PERSON = clients({"age": (I32, [250]), "income": F32})
DOUBLE = fc.python_computation(lambda x: 2 * x, F32, result=F32, name="double")
TOTAL = saved(fc.federated_computation(lambda x: fc.federated_sum(x.age), PERSON))
RAW = saved(fc.federated_computation(lambda x: {"incomes": x.income}, PERSON))
PYTHON = saved(
    fc.federated_computation(lambda x: fc.federated_sum(fc.federated_map(DOUBLE, x.income)), PERSON)
)
CUSTOM, SECURE = saved(samples.custom_aggregate), saved(samples.secure_sum)
FLAG = saved(fc.federated_computation(lambda x: fc.federated_which(x), clients(np.bool_)))
SUM = "stage 1, lambda > federated_sum"


@pytest.mark.parametrize(
    ("data", "rule", "refusing", "accepting", "place"),
    [
        (TOTAL, "hashes", ["0" * 64], [fc.audit.report(TOTAL).sha256.upper()], "the file"),
        (TOTAL, "hashes", [], None, "the file"),
        (TOTAL, "max_upload_bytes", 999, 1000, SUM),
        (TOTAL, "columns", ["income"], ["age"], "column age"),
        (TOTAL, "require_secure_aggregation", True, False, SUM),
        (FLAG, "require_secure_aggregation", True, False, "stage 1, lambda > federated_which"),
        (RAW, "allow_as_is", False, True, "stage 1, result.incomes"),
        (
            CUSTOM,
            "allow_custom_aggregates",
            False,
            True,
            "stage 1, custom_aggregate > federated_aggregate",
        ),
        (
            PYTHON,
            "python_leaves",
            ["other"],
            ["double"],
            "stage 1, lambda > federated_map > double",
        ),
        (PYTHON, "python_leaves", [], ["*"], "stage 1, lambda > federated_map > double"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_each_rule_refuses_and_accepts(data, rule, refusing, accepting, place):
    with pytest.raises(PolicyError, match=f"Refused by the rule {rule}, at ") as refusal:
        admit(Policy(**{rule: refusing}), data)
    assert (refusal.value.rule, refusal.value.place) == (rule, place)
    assert saved(admit(Policy(**{rule: accepting}), data)) == data


@pytest.mark.parametrize(("data", "rule"), [(RAW, "allow_as_is"), (PYTHON, "python_leaves")])
def test_the_default_refuses_raw_values_and_python(data, rule):
    with pytest.raises(PolicyError, match=rule):
        admit(Policy(), data)


def test_what_is_admitted_runs():
    assert admit(Policy.open(), RAW)([{"age": [0] * 250, "income": 2.0}]) == {"incomes": [2.0]}
    secure = admit(Policy(require_secure_aggregation=True), SECURE)
    assert secure([[1, 9], [2, 9]])[0].tolist() == [3, 18]


def test_the_byte_limit_is_on_all_stages_together():
    @fc.federated_computation(clients(F32))
    def two_stages(x):
        least = fc.federated_broadcast(fc.federated_min(x))
        return fc.federated_sum(fc.federated_map(lambda a, b: a - b, (x, least)))

    with pytest.raises(PolicyError, match="max_upload_bytes, at stage 2"):
        admit(Policy(max_upload_bytes=7), saved(two_stages))


def test_rounds_cohorts_and_actual_sizes_are_checked_as_they_come():
    policy = Policy(max_rounds=2, min_cohort=3, max_upload_bytes=10)
    admit_round(policy, rounds_run=1, cohort_size=3, place="round 2")
    admit_upload(policy, total_bytes=10, place="stage 1")
    with pytest.raises(PolicyError, match="max_rounds, at round 3"):
        admit_round(policy, rounds_run=2, cohort_size=3, place="round 3")
    with pytest.raises(PolicyError, match="min_cohort, at round 2"):
        admit_round(policy, rounds_run=1, cohort_size=2, place="round 2")
    with pytest.raises(PolicyError, match="max_upload_bytes, at stage 1"):
        admit_upload(policy, total_bytes=11, place="stage 1")


def test_a_refusal_is_one_short_line_whatever_the_file_names():
    data = edited(
        fc.framework.deserialize_computation(TOTAL),
        lambda module: setattr(module.functions[-1], "name", "\x1b\n" * 10_000),
    )
    with pytest.raises(PolicyError) as refusal:
        admit(Policy(max_upload_bytes=0), data)
    assert str(refusal.value).isprintable() and len(str(refusal.value)) < 1200
    assert refusal.value.place.endswith("federated_sum")
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_policy_is_read_from_toml(tmp_path, start, newline):
    lines = ["# Site", "max_rounds = 1_000", 'columns = ["âge"]', "allow_as_is = true"]
    (tmp_path / "policy.toml").write_bytes(start + newline.join(map(str.encode, lines)))
    wanted = Policy(max_rounds=1000, columns=["âge"], allow_as_is=True)
    assert Policy.from_toml(tmp_path / "policy.toml") == wanted


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rules"),
        (b"max_round = 3", "no rule 'max_round'. Did you mean max_rounds?"),
        (b"[site]\nmax_rounds = 3", "no rule 'site'. The rules are hashes"),
        (b"max_rounds = 3\nmax_rounds = 4\n", "line 2"),
        (b"max_rounds = true", "whole number"),
        (b"max_rounds = 1.000", "whole number"),
        (b"max_rounds = -1", "negative"),
        (b'max_upload_bytes = "1 MB"', "whole number"),
        (b'allow_as_is = "false"', "true or false"),
        (b'columns = "age"', "list of strings"),
        (b"columns = [1]", "list of strings"),
        (b'hashes = ["abc"]', "64 hex digits"),
        ("max_rounds = 3".encode("utf-16"), "UTF-8"),
        (b"columns = " + b"[" * 5000, "nested too deeply"),
        (b"max_rounds = 0x" + b"f" * 5000, "below 2\\*\\*63"),
        (b"#" * 1_000_001, "too large"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, cause):
    (tmp_path / "policy.toml").write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot read the policy in .*policy.toml: .*{cause}"):
        Policy.from_toml(tmp_path / "policy.toml")
