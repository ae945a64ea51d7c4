"""Stands where Flower has a part of its message API, to say that it is not offered."""

from fedcontract.flower.missing import explain_missing

__getattr__ = explain_missing(__name__, is_message_api=True)
