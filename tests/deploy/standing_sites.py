"""Sites that run from a file, in threads, and the contracts that their tests call."""

import collections
import threading
from pathlib import Path

import numpy as np
from deploy.contracts import clients
from deploy.support import events

import fedcontract as fc

AGES = clients(fc.SequenceType(collections.OrderedDict(age=np.float64)))
TABLE = "age,sex\n30,M\n40,F\n50,M\n"
UNASKED = "[approval]\nrequired = false\n"


def record_sum(**mechanism):
    def ages(rows):
        return fc.federated_sum(fc.sequence_record_sum(rows, lambda x: x["age"], **mechanism))

    return fc.federated_computation(ages, AGES)


@fc.federated_computation(AGES)
def age_total(rows):
    """It is no record sum, so no waiver covers it."""
    add = fc.federated_computation(lambda own: fc.sequence_sum(own), AGES.member)
    return fc.federated_sum(fc.federated_map(add, rows))["age"]


EXACT, NOISY = record_sum(), record_sum(clip=100.0, noise_multiplier=5.0)


class Gate:
    """A loader that counts its calls, and waits while it is shut."""

    def __init__(self, value):
        self.value, self.calls, self.is_open = value, 0, threading.Event()
        self.is_open.set()

    def __call__(self):
        self.calls += 1
        assert self.is_open.wait(60)
        return self.value


gate = None  # The fixture of this name sets it.
GATED = '[data.gated]\nloader = "deploy.standing_sites:gate"\n'


class Site:
    """A folder with a table and a site's file. `write` gives the end of that file."""

    def __init__(self, federation, folder, name, rest="", trust=None):
        self.federation, self.name, self.folder = federation, name, Path(folder, name)
        self.folder.mkdir()
        self.file, self.table = self.folder / "site.toml", self.folder / "ward.csv"
        self.work = self.folder / "work"
        self.table.write_text(TABLE)
        self.top = (
            f'address = "{federation.server.address}"\nwork_dir = "work"\ndefault_data = "ward"\n'
            + (trust or f'insecure = true\nid = "{name}"')
            + '\n[data.ward]\npath = "ward.csv"\n'
        )
        self.write(rest)

    def write(self, rest):
        self.file.write_text(f"{self.top}{rest}\n# end\n")

    def start(self):
        self.stop = threading.Event()
        self.federation.callback(self.stop.set)
        self.end = self.federation.threads.submit(fc.deploy.run_site, self.file, self.stop)
        return self

    def restart(self):
        self.stop.set()
        self.end.result()
        self.start()

    @property
    def approvals(self):
        return fc.deploy.Approvals(self.file)

    def events(self, name):
        return events(self.work, name)
