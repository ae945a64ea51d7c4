"""Secure sums by double masking. `docs/security.md` has the protocol and what it protects.

Bonawitz et al., CCS 2017, on the sparse graph of Bell et al., CCS 2020.
"""
