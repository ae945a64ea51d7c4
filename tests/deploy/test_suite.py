"""The executor suite, through real gRPC."""

from deploy.support import Federation

import fedcontract as fc
from fedcontract.executors.interface import InProcessExecutor
from fedcontract.executors.turnout import KeepsTurnout

OPEN = fc.audit.Policy.open(python_leaves=["fedcontract.testing.sorted"])


class OnDemand(InProcessExecutor, KeepsTurnout):
    """A server's executor, with a client started for each id that a case names."""

    def __init__(self):
        self.federation = Federation()
        self.server = self.federation.serve(quorum=1.0)
        self.unsupported = self.server.executor.unsupported
        self.started = set()

    def evaluate(self, invocation, argument):
        new = set(invocation.client_ids) - self.started
        self.started |= new
        self.federation.join(dict.fromkeys(new), policy=OPEN, share_errors=True)
        return self.server.executor.evaluate(invocation, argument)

    def close(self):
        self.federation.close()


class TestDeployed(fc.testing.ExecutorSuite):
    executor_factory = OnDemand
    adds_in_order_of_arrival = True
    draws_in_secret = True
    cohort_sizes = (1, 99, 100, 101)
