"""What the fuzzers share: starting libFuzzer, and mutations that keep an input's structure.

Each fuzzer is a script that takes libFuzzer's flags, such as `-max_total_time=120`. To repeat a
finding, give it the path of the `crash-...` file in `build/fuzz`.
"""

import copy
import random
import sys
from pathlib import Path

import atheris
from google.protobuf.descriptor import FieldDescriptor

ROOT = Path(__file__).parent.parent
NUMBERS = [0, 1, 2, 3, -1, -2, 64, 65, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1]
_JSON = [*NUMBERS, None, True, 0.5, float("nan"), float("inf"), 10**400, "", "a", [], [[]], {}]


def run(name, check, seeds, mutate=None):
    """Call `check(data)` until it raises. `mutate(data, random)` makes most of the inputs."""

    def mutated(data, max_size, seed):
        choices = random.Random(seed)
        if mutate is not None and choices.random() < 0.8:
            changed = mutate(data, choices)
            if changed is not None and len(changed) <= max_size:
                return changed
        return atheris.Mutate(data, max_size)

    corpus = ROOT / "build" / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    flags = [f"-artifact_prefix={corpus}-", "-timeout=30", "-max_len=65536", "-len_control=0"]
    inputs = [] if any(not x.startswith("-") for x in sys.argv[1:]) else [str(corpus)]
    atheris.Setup([sys.argv[0], *flags, *sys.argv[1:], *inputs], check, custom_mutator=mutated)
    atheris.Fuzz()


def mutate_bytes(data):
    """libFuzzer's own mutation."""
    return atheris.Mutate(data, len(data) + 16)


def mutate_message(root, choices, words=()):
    """Change one field somewhere in a protobuf message. Text may become one of the `words`."""
    message = choices.choice(list(_messages(root)))
    if not message.DESCRIPTOR.fields:
        return
    field = choices.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if choices.random() < 0.1:
        message.ClearField(field.name)
    elif _is_map(field):
        if value:
            del value[choices.choice(sorted(value))]
    elif field.is_repeated:
        _mutate_repeated(value, field, choices, words)
    elif field.message_type is not None:
        value.SetInParent()
    else:
        setattr(message, field.name, _scalar(field, value, choices, words))


def mutate_json(value, choices):
    """A copy of some JSON data, with one member replaced or removed."""
    if not (isinstance(value, dict | list) and value) or choices.random() < 0.15:
        return copy.deepcopy(choices.choice(_JSON))
    changed = copy.copy(value)
    key = choices.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if choices.random() < 0.15:
        del changed[key]
    else:
        changed[key] = mutate_json(value[key], choices)
    return changed


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            members = value.values() if _is_map(field) else value if field.is_repeated else [value]
            for member in members:
                if hasattr(member, "ListFields"):
                    yield from _messages(member)


def _mutate_repeated(members, field, choices, words):
    at = choices.randrange(len(members)) if members else None
    if at is not None and choices.random() < 0.3:
        del members[at]
    elif field.message_type is not None:
        added = members.add()
        if at is not None:
            added.CopyFrom(members[at])
    elif at is None or choices.random() < 0.3:
        members.append(_scalar(field, None, choices, words))
    else:
        members[at] = _scalar(field, members[at], choices, words)


def _scalar(field, old, choices, words):
    match field.type:
        case FieldDescriptor.TYPE_STRING if words and choices.random() < 0.7:
            return choices.choice(words)
        case FieldDescriptor.TYPE_STRING:
            return mutate_bytes((old or "").encode()).decode(errors="replace")
        case FieldDescriptor.TYPE_BYTES:
            return mutate_bytes(old or b"")
        case FieldDescriptor.TYPE_BOOL:
            return not old
        case FieldDescriptor.TYPE_ENUM:
            return choices.choice(field.enum_type.values).number
    number = choices.choice([choices.choice(NUMBERS), choices.randrange(12)])
    match field.cpp_type:
        case FieldDescriptor.CPPTYPE_INT32:
            return min(number, 2**31 - 1)
        case FieldDescriptor.CPPTYPE_UINT32:
            return number % 2**32
        case FieldDescriptor.CPPTYPE_UINT64:
            return number % 2**64
    return number
