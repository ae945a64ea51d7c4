"""What an app is told about its run and its node, and the state that it keeps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fedcontract.flower.app.records import RecordDict, State


@dataclass
class Context:
    """What an app's functions are given. Only `state` outlasts a node's call."""

    run_id: int = 0
    node_id: int = 0
    node_config: dict[str, Any] = field(default_factory=dict)
    state: RecordDict = field(default_factory=State)
    run_config: dict[str, Any] = field(default_factory=dict)
    series_id: int = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":
            value = State() if value is None else State.sharing(value)
        super().__setattr__(name, value)
