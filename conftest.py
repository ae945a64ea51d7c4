"""The names that examples in docstrings may use without importing them."""

import numpy as np
import pytest

import fedcontract as fc


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(fc=fc, np=np)
