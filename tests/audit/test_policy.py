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


def record_sum(element=F32, fn=lambda x: x, **mechanism):
    def total(data):
        return fc.federated_sum(fc.sequence_record_sum(data, fn, **mechanism))

    return saved(fc.federated_computation(total, clients(fc.SequenceType(element))))


EXACT, FAINT, NOISY = (record_sum(clip=1.0, noise_multiplier=x) for x in (0.0, 0.01, 2.0))


@pytest.mark.parametrize(
    ("rules", "refused"),
    [
        ({}, [None, None, "min_records", None]),
        ({"max_epsilon": 3, "delta": 1e-6}, ["max_epsilon", "max_epsilon", "max_epsilon", None]),
        ({"max_epsilon": 2, "delta": 1e-6}, ["max_epsilon"] * 4),
        ({"only_record_sums": True}, ["only_record_sums", None, "min_records", None]),
        ({"only_record_sums": True, "min_records": 1}, ["only_record_sums", None, None, None]),
    ],
)
def test_a_budget_needs_a_proof_and_small_cells_need_record_sums(rules, refused):
    def rule_against(data):
        try:
            admit(Policy(**rules), data)
        except PolicyError as refusal:
            return refusal.rule
        return None

    assert list(map(rule_against, [TOTAL, EXACT, FAINT, NOISY])) == refused


def test_sampling_stands_in_for_half_of_the_least_noise_at_most():
    admit(Policy(), record_sum(clip=1.0, noise_multiplier=0.3, sampling_rate=0.01))
    for noise, rate in (0.3, 0.9), (0.2, 0.01):
        with pytest.raises(PolicyError, match="hides no small cell"):
            admit(Policy(), record_sum(clip=1.0, noise_multiplier=noise, sampling_rate=rate))


def test_a_listed_column_covers_its_fields_and_no_other_column():
    policy = Policy(columns=["phone"])
    admit(policy, record_sum({"phone": {"number": F32}}, lambda row: row.phone.number))
    with pytest.raises(PolicyError, match=r"column phone\.number"):
        admit(policy, record_sum({"phone.number": F32}, lambda row: row["phone.number"]))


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
    lines += ["max_epsilon = 3", "delta = 1e-6", "min_records = 5", "only_record_sums = true"]
    (tmp_path / "policy.toml").write_bytes(start + newline.join(map(str.encode, lines)))
    privacy = {"max_epsilon": 3.0, "delta": 1e-6, "min_records": 5, "only_record_sums": True}
    wanted = Policy(max_rounds=1000, columns=["âge"], allow_as_is=True, **privacy)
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
        (b"max_epsilon = 3", "both max_epsilon and delta"),
        (b"delta = 1e-6", "both max_epsilon and delta"),
        (b"epsilon = 3", "Did you mean max_epsilon?"),
        (b'max_epsilon = 3\ndelta = "1e-6"', "delta must be a number"),
        (b"max_epsilon = true\ndelta = 1e-6", "max_epsilon must be a number"),
        (b"max_epsilon = nan\ndelta = 1e-6", "above 0 and finite"),
        (b"max_epsilon = 0x" + b"f" * 5000, "above 0 and finite"),
        (b"max_epsilon = 3\ndelta = 1e6", "above 0 and below 1"),
        (b"min_records = 0", "at least 1"),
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
