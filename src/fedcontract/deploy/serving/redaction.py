"""An error as an analyst may see it."""

from __future__ import annotations

from fedcontract.compiler.plan import Plan
from fedcontract.deploy import failures
from fedcontract.executors.remote import QuorumError, UpdateRefused
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import ClientError, ComputationError, remote_error, stand_in

_WITHHELD = "The details could quote what a site has sent, so they stay at the server."
REFUSED_ANSWER = (
    f"Its answer has the wrong type, size or weight, or an aggregate failed on it. {_WITHHELD}"
)


def redacted(error: Exception, plan: Plan | None = None) -> Exception:
    """The error of a call on sites, without any value that a site has sent.

    The text of a step that fails at the server may have an answer or an aggregate in it. It is
    shown only if the call's `plan` has that very text, as it does for a sum that overflows.
    """
    if isinstance(error, ClientError):
        own = [(site, redacted_failure(x)) for site, x in error.failures.items()]
        return (
            type(error)(own, error.reason) if isinstance(error, QuorumError) else ClientError(own)
        )
    if not isinstance(error, ComputationError):
        return error
    operations = (step.op for step in (() if plan is None else plan.server_steps))
    if str(error.__cause__) in {
        op.text for op in operations if isinstance(op, Arithmetic) and op.text
    }:
        return error
    step, kind = str(error).partition(": ")[0], type(error.__cause__ or error).__name__
    message = f"{step}: It raised {kind} at the server. {_WITHHELD}"
    return remote_error(message, stand_in(kind, _WITHHELD))


def redacted_failure(error: Exception) -> Exception:
    """Why a site was left out of a call, without anything that was in its answer."""
    if not isinstance(error.__cause__, UpdateRefused):
        return error
    return failures.blamed(UpdateRefused(REFUSED_ANSWER))
