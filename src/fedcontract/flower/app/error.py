"""What a reply holds in place of content."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcontract.simulation.history import Failure


@dataclass
class Error:
    """A code of `ErrorCode` or of the app's own, and a reason.

    If the runtime made the error, `failure` has the node, the exception and its traceback.
    """

    code: int
    reason: str | None = None
    failure: Failure | None = field(default=None, kw_only=True, repr=False, compare=False)
