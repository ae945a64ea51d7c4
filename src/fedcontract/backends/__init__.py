"""Ready-made execution contexts."""

from fedcontract.backends import native, reference
from fedcontract.compat.missing import explain_missing

__all__ = ["native", "reference"]

__getattr__ = explain_missing(__name__)
