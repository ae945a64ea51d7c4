"""Secure sums by double masking. `docs/reference/security.md` has the protocol and its limits.

Bonawitz et al., CCS 2017, on the sparse graph of Bell et al., CCS 2020.
"""
