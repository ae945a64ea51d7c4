"""TensorFlow's run-time errors, cut down to their reason."""

from __future__ import annotations

import re
import traceback

import tensorflow as tf

from fedcontract.ir.failures import LeafError
from fedcontract.types.source import Source, is_library_file

_STACK_DUMP = re.compile(
    r"""
    \AGraph\ execution\ error:\n
    (?: (?: Detected\ at\ node.* | <stack\ traces\ unavailable> | \ \ .* )? \n )*
    """,
    re.VERBOSE,
)
_GENERATED = re.compile(
    r"""
    \{\{ [^}]* \}\}                                      # the tag of a node or a function
    | \d+\ root\ error\(s\)\ found\.\s+\(0\)\ \w+:       # the head of a list of errors
    | Error\ in\ user-defined\ function\ .*?\ iterator:\ \S+   # the path through a dataset
    """,
    re.VERBOSE,
)
_TRAILER = re.compile(r"\n\s*\[\[|\[Op:")


def leaf_error(error: Exception, line: Source | None = None) -> LeafError:
    """An error with its reason and the user's line, but none of TensorFlow's names or stacks."""
    reason = str(error)
    if isinstance(error, tf.errors.OpError):
        text = _TRAILER.split(_STACK_DUMP.sub("", error.message))[0]
        reason = " ".join(_GENERATED.sub("", text).split())
    return LeafError(f"{type(error).__name__}: {reason}" + (f"\n  {line}" if line else ""))


def line_of(error: Exception) -> Source | None:
    """The innermost of the user's lines in an error's traceback."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Source(frame.f_code.co_filename, line) for frame, line in frames]
    return next((line for line in reversed(lines) if not is_library_file(line.file)), None)
