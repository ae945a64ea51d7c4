"""Ready-made execution contexts."""

from fedcontract.backends import native, ray, reference
from fedcontract.compat.missing import explain_missing

__all__ = ["native", "ray", "reference"]

__getattr__ = explain_missing(__name__)
