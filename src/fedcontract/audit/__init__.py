"""What a computation would disclose, and the policy by which a client accepts or refuses it."""

from fedcontract.audit.admission import admit
from fedcontract.audit.epsilon import epsilon_of, noise_multiplier_of
from fedcontract.audit.policy import Policy, PolicyError
from fedcontract.audit.reports import report
from fedcontract.audit.views import Report

__all__ = [
    "Policy",
    "PolicyError",
    "Report",
    "admit",
    "epsilon_of",
    "noise_multiplier_of",
    "report",
]
