"""What a leaf's stored form shows, with no runtime. A Python leaf's shows nothing."""

from __future__ import annotations

from fedcontract.ir.leaves import Leaf, Reach, kind_module


def ops_of(leaf: Leaf) -> dict[str, Reach]:
    """Every op that a leaf names, with what it can reach."""
    if leaf.kind == "python":
        return {}
    ops: dict[str, Reach] = kind_module(leaf.kind, "ops").ops_in(leaf)
    return ops


def unread_parts(leaf: Leaf) -> frozenset[int]:
    """The positions of the parts of its argument that a leaf is known not to read."""
    if leaf.kind == "python":
        return frozenset()
    return frozenset(kind_module(leaf.kind, "ops").unread_parts(leaf))
