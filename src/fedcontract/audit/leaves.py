"""What a leaf's stored form shows, with no runtime. A Python leaf's shows nothing."""

from __future__ import annotations

from fedcontract.ir.leaves import Leaf, Reach


def ops_of(leaf: Leaf) -> dict[str, Reach]:
    """Every op that a leaf names, with what it can reach."""
    return dict(leaf.ops())


def unread_parts(leaf: Leaf) -> frozenset[int]:
    """The positions of the parts of its argument that a leaf is known not to read."""
    return frozenset(leaf.unread_parts())
