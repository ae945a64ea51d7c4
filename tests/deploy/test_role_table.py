"""Every caller against every call of the protocol. The table is the one in the reference."""

import importlib
import pkgutil
import re
import secrets
import shutil
from pathlib import Path

import grpc
import pytest
from deploy import contracts
from deploy.support import Federation
from grpc_health.v1 import health_pb2

import fedcontract as fc
from fedcontract.deploy import analysts_pb2, protocol, studies_pb2
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.credentials import for_channel

PAGE = Path(__file__).parents[2] / "docs/reference/security.md"
ROWS = re.findall(r"^\| `(\w+\.\w+)` \|[^|]+\| (.*) \|$", PAGE.read_text("utf-8"), re.MULTILINE)
COLUMNS = re.search(r"\| Call \| To \| (.*) \|", PAGE.read_text("utf-8"))[1].split(" | ")
TABLE = {call: dict(zip(COLUMNS, cells.split(" | "), strict=True)) for call, cells in ROWS}
OWN_SERVICES = [
    service
    for module in pkgutil.walk_packages(fc.deploy.__path__, "fedcontract.deploy.")
    if module.name.endswith("_pb2")
    for service in importlib.import_module(module.name).DESCRIPTOR.services_by_name.values()
]
SERVICES = [*OWN_SERVICES, health_pb2.DESCRIPTOR.services_by_name["Health"]]
SERVING = health_pb2.HealthCheckResponse.SERVING
PROCESS = contracts.ledger()


class Caller:
    """Makes calls with no checks of its own, and always claims to be the site "a" too."""

    def __init__(self, federation, credentials):
        tls = for_channel(credentials)
        self.studies = fc.deploy.Studies(federation.server.address, credentials=credentials)
        channel = federation.enter_context(grpc.secure_channel(federation.server.address, tls))
        self._methods = {x.name: protocol.methods_of(x, channel) for x in SERVICES}

    def call(self, name, request):
        service, method = name.split(".")
        metadata = [(protocol.VERSION_KEY, "1"), (protocol.CLIENT_KEY, b"a")]
        return self._methods[service][method](request, metadata=metadata, timeout=30)


class Scene(Federation):
    """A standing server, and a caller for each column. All that can be are named "a"."""

    def __init__(self, folder):
        super().__init__()
        self.authority = authority = fc.deploy.Authority(folder / "certs")

        def issued():
            own = authority.issue_server(["127.0.0.1"])
            issuers = authority.issue_client, authority.issue_analyst, authority.issue_operator
            folders = [own, *(issue("a") for issue in issuers)]
            copies = (shutil.copytree(x, folder / secrets.token_hex(8)) for x in folders)
            return [fc.deploy.Credentials.load(copy) for copy in copies]

        revoked = issued()
        for role in "site", "analyst", "operator":
            authority.revoke("a", role=role)
        authority.revoke("server")
        server, site, analyst, operator = issued()
        own, announced = folder / "certs/server", [contracts.total]
        self.serve(credentials=own, work_dir=folder / "server", contracts=announced)
        credentials = {
            "Site": [site],
            "Owner": [analyst],
            "Other analyst": [fc.deploy.Credentials.load(authority.issue_analyst("b"))],
            "Operator": [operator],
            "Server": [server],
            "Revoked": revoked,
            "None": [fc.deploy.Credentials(authority=server.authority)],
        }
        self.callers = {x: [Caller(self, each) for each in own] for x, own in credentials.items()}
        self.site, self.owner = self.callers["Site"][0], self.callers["Owner"][0]
        self._study = None

    def study(self, *, is_stopped=False):
        """The id of a study of the owner's, which waits for ever for its site unless stopped."""
        if self.state(self._study) is None:
            self._study = self.owner.studies.submit(PROCESS, rounds=1).id
        if is_stopped != (self.state(self._study) == "stopped"):
            change = "Studies.Stop" if is_stopped else "Studies.Resume"
            self.owner.call(change, studies_pb2.StudyId(id=self._study))
        return self._study

    def state(self, study_id):
        return {x.id: x.state for x in self.server.status().studies}.get(study_id)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with Scene(tmp_path_factory.mktemp("roles")) as scene:
        yield scene


def question(name, **kind):
    study = analysts_pb2.Study(key=name.encode().ljust(16), name=name)
    return iter([analysts_pb2.Request(question=analysts_pb2.Question(study=study, **kind))])


def first_of(stream):
    try:
        return next(stream)
    finally:
        stream.cancel()


def succeeds(scene, caller, name):
    """Make a call, and return whether it did its work. It is about the owner's study, if any."""
    call = lambda request: caller.call(name, request)  # noqa: E731
    match name:
        case "Federation.Describe":
            return bool(call(pb.Nothing()).contracts)
        case "Federation.Decline":
            return call(pb.Failure(type="OSError")) == pb.Nothing()
        case "Federation.Listen":
            return first_of(call(pb.Hello(serves_studies=True))).HasField("welcome")
        case "Federation.Fetch":
            (contract,) = scene.site.call("Federation.Describe", pb.Nothing()).contracts
            return bool(first_of(call(pb.Wanted(contract=contract))).data)
        case "Federation.Submit":
            return bool(call(iter([pb.Piece(head=pb.Head(task="none"))])).verdict)
        case "Federation.Inspect":
            return bool(call(pb.Nothing()).clients)
        case "Analysis.Greet":
            return bool(call(analysts_pb2.Nothing()).analyst)
        case "Analysis.Ask":
            list(scene.owner.call(name, question("open", roll={})))
            assert "open" in [x.name for x in scene.server.status().studies]
            list(call(question("open", close={})))
            return "open" not in [x.name for x in scene.server.status().studies]
        case "Studies.Submit":
            try:
                call(iter([studies_pb2.Upload(head={})]))
            except grpc.RpcError as error:
                if error.code().name != "INVALID_ARGUMENT":  # That is said only to one who may.
                    raise
            return scene.state(caller.studies.submit(PROCESS, rounds=1).id) is not None
        case "Studies.List":
            return scene.study() in [x.id for x in call(pb.Nothing())]
        case "Studies.Follow":
            wanted = studies_pb2.Following(id=scene.study(), only_past=True)
            return list(call(wanted))[-1].status.id == wanted.id
        case "Studies.Fetch":
            return bool(list(call(studies_pb2.ModelWanted(id=scene.study(), round=0)))[-1].data)
        case "Studies.Stop":
            return scene.state(call(studies_pb2.StudyId(id=scene.study())).id) == "stopped"
        case "Studies.Resume":
            return call(studies_pb2.StudyId(id=scene.study(is_stopped=True))).state != "stopped"
        case "Studies.Delete":
            call(wanted := studies_pb2.StudyId(id=scene.study(is_stopped=True)))
            return scene.state(wanted.id) is None
        case "Health.Check":
            return call(health_pb2.HealthCheckRequest()).status == SERVING
        case "Health.Watch":
            return first_of(call(health_pb2.HealthCheckRequest())).status == SERVING


def outcome(scene, column, caller, name):
    refusal = "UNAVAILABLE" if column == "None" else "PERMISSION_DENIED"  # TLS hangs up on it.
    try:
        return "yes" if succeeds(scene, caller, name) else "hidden"
    except grpc.RpcError as error:
        return {refusal: "no", "NOT_FOUND": "hidden"}.get(error.code().name, error)


def test_every_call_has_a_row():
    calls = {f"{service.name}.{x.name}" for service in OWN_SERVICES for x in service.methods}
    assert calls == {call for call in TABLE if not call.startswith("Health.")}


@pytest.mark.parametrize("name", TABLE)
def test_each_caller_gets_what_the_table_says(scene, name):
    found = {
        column: {outcome(scene, column, caller, name) for caller in callers}
        for column, callers in scene.callers.items()
    }
    assert found == {column: {cell} for column, cell in TABLE[name].items()}


def test_a_revocation_ends_the_calls_that_are_open(scene):
    load, authority = fc.deploy.Credentials.load, scene.authority
    analyst = Caller(scene, load(authority.issue_analyst("leaver")))
    operator = Caller(scene, load(authority.issue_operator("leaver")))
    following = studies_pb2.Following(id=analyst.studies.submit(PROCESS, rounds=1).id)
    streams = [
        analyst.call("Studies.Follow", following),
        operator.call("Studies.Follow", following),
        analyst.call("Analysis.Ask", question("waits", wait_for={"count": 9})),
    ]
    for stream in streams:
        next(stream)
    for role in "operator", "analyst":  # The latter's revocation also stops the study.
        authority.revoke("leaver", role=role)
    for stream in streams:
        with pytest.raises(grpc.RpcError, match=r"(?s)PERMISSION_DENIED.* is revoked"):
            list(stream)
