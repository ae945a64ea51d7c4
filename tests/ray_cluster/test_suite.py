"""The Ray executor passes the suite, with the local executor's bits."""

import functools

import pytest

import fedcontract as fc
import fedcontract.testing


class TestRay(fc.testing.ExecutorSuite):
    identical_to = functools.partial(fc.framework.LocalExecutor, workers=1)

    @classmethod
    def setUpClass(cls):
        """Make no executor: the shared one is warm already."""

    @pytest.fixture(autouse=True)
    def _use_the_shared_executor(self, shared):
        self.executor = shared
