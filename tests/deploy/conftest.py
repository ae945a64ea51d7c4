import sys

import pytest
from deploy import standing_sites
from deploy.support import Federation, eventually

import fedcontract as fc
from fedcontract.deploy import file_versions
from fedcontract.deploy.participation import client_loop
from fedcontract.deploy.site import running, sources

collect_ignore = ["client_process.py"]
# They have a hundred sites at once, whose quick ticks would cost more time than they save.
CROWDED = "test_secure_sums.py", "test_suite.py"


@pytest.fixture(scope="module", autouse=True)
def _short_pauses(request):
    """A site trusts a file that has just been written, and sees at once that it is to stop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "_QUIET_SECONDS", 0.01)
        patch.setattr(file_versions, "_QUIET_SECONDS", 0)
        patch.setattr(sources, "_QUIET_SECONDS", 0)
        if request.path.name not in CROWDED:
            patch.setattr(client_loop, "_TICK_SECONDS", 0.04)
        yield


@pytest.fixture
def federation():
    with Federation() as federation:
        yield federation


@pytest.fixture
def authority(tmp_path):
    return fc.deploy.Authority(tmp_path / "certs")


@pytest.fixture
def gate(monkeypatch, federation):
    """The loader of the data set "gated"."""
    monkeypatch.setattr(standing_sites, "gate", gate := standing_sites.Gate(7))
    yield gate
    gate.is_open.set()


@pytest.fixture
def open_site(federation, tmp_path, monkeypatch):
    """Starts a site from a file that ends with this text, and first a standing server for it."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    federation.serve(work_dir=tmp_path / "server", policy=fc.audit.Policy.open(), quorum=None)

    def open_site(rest="", name="north"):
        site = standing_sites.Site(federation, tmp_path, name, rest).start()
        eventually(
            lambda: name in federation.server.clients or (site.end.done() and site.end.result())
        )
        return site

    return open_site


@pytest.fixture
def notebook(federation):
    """Opens a study at the federation's server."""
    return lambda **options: federation.enter_context(
        fc.deploy.connect(federation.server.address, insecure=True, **options)
    )
