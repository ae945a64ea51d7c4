"""The few words in which a server says why a client is missing from a round."""

from __future__ import annotations

from fedcontract.deploy.failures import MAY_BE_OLDER

NEVER_CONNECTED, NOT_BACK, REVOKED = "never connected", "not back since the restart", "revoked"
_WORDS = {"Disconnected": "left", "DeadlinePassed": "late", "Revoked": REVOKED}


def reason_for(error_type: str, rule: str | None) -> str:
    """Why a client failed, from the name of the error's class and any rule by which it refused."""
    if rule:
        return f"refused by the rule {rule}" + f"; {MAY_BE_OLDER}" * (rule == "format")
    return _WORDS.get(error_type, f"failed with {error_type}")
