"""Programs as text."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from fedcontract.ir import nodes
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf


def show(root: nodes.Body) -> str:
    """A program and the functions in it, one typed node a line."""
    bodies = nodes.bodies_in(root)[::-1]
    seen: collections.Counter[str] = collections.Counter()
    names: dict[nodes.Body, str] = {}
    for body in bodies:
        seen[body.name] += 1
        names[body] = body.name + (f"#{seen[body.name]}" if seen[body.name] > 1 else "")
    return "\n\n".join(_show_body(body, names) for body in bodies)


def show_constant(op: nodes.Constant) -> str:
    """A constant, with its value if that is short."""
    return f"constant({op.value.tolist() if op.value.size <= 4 else '...'!s:.60})"


def show_arithmetic(op: Arithmetic, inputs: list[str]) -> str:
    """An arithmetic operation with its operands and options."""
    options = [str(list(op.integers))] * bool(op.integers) + [repr(op.text)] * bool(op.text)
    return f"{op.name}({', '.join(inputs + options)})"


def _show_body(body: nodes.Body, names: Mapping[nodes.Body, str]) -> str:
    if isinstance(body, Leaf):
        return f"{body.kind} {names[body]}: {body.type_signature}"
    lines = [f"federated {names[body]}: {body.type_signature}"]
    for index, node in enumerate(body.nodes):
        lines.append(f"  v{index}: {node.type} = {_show_node(node, names)}")
    return "\n".join([*lines, f"  return v{body.result}"])


def _show_node(node: nodes.Node, names: Mapping[nodes.Body, str]) -> str:
    inputs = [f"v{index}" for index in node.inputs]
    match node.op:
        case nodes.Parameter():
            return "parameter"
        case nodes.Capture():
            return "captured"
        case nodes.Constant():
            return show_constant(node.op)
        case nodes.Pack(fields):
            pairs = zip(fields, inputs, strict=True)
            return f"<{','.join(f'{name}={value}' if name else value for name, value in pairs)}>"
        case nodes.Select(index):
            return f"{inputs[0]}[{index}]"
        case nodes.Function(body):
            return names[body] + (f" capturing {', '.join(inputs)}" if inputs else "")
        case nodes.Call():
            return f"{inputs[0]}({', '.join(inputs[1:])})"
        case nodes.Intrinsic(name, placement, numbers):
            options = [str(placement)] * bool(placement) + [f"{x:g}" for x in numbers]
            return f"{name}({', '.join(inputs + options)})"
        case Arithmetic():
            return show_arithmetic(node.op, inputs)
