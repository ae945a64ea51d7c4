"""The settings of a run of `train`, and the check that a checkpoint holds the same run."""

from fedcontract.fingerprints.settings import (  # Until flower/ and run.py import them from there.
    Difference,
    Settings,
    differences,
    digest,
    is_same,
    listed,
)

__all__ = ["Difference", "Settings", "differences", "digest", "is_same", "listed"]
