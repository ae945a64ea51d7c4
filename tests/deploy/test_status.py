"""What `status` shows an operator."""

import json

from deploy.support import eventually

import fedcontract as fc
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.status import as_json, status_in


def test_the_text_shows_each_study_and_site():
    message = pb.Status(rounds_started=50, rounds_finished=49, warnings=["It ends soon."])
    heart = {"round": 700, "target": 1000, "metrics": {"loss": 0.312345, "accuracy": 0.5}}
    message.studies.add(id="3f", name="heart", analyst="ada", state="running", **heart)
    message.studies.add(
        id="c0", name="ages", analyst="bo", state="waiting", undecided="abcdefghijkl"
    )
    message.clients.add(id="a", is_connected=True, state="refusing", reason="rule columns")
    message.clients.add(id="b", is_connected=True, is_working=True, answers=1200)
    message.clients.add(id="c", state="revoked")
    message.incidents.add(client="a", study="3f", round=9, type="OSError", message="Full.\nMore.")
    assert str(status_in(message)).splitlines() == [
        "Warning: It ends soon.",
        "",
        "Rounds: 49 finished of 50 started, in all studies since the server started",
        "Bytes: 0 down and 0 up",
        "Clients: 2 connected of 2",
        "",
        "study  name   analyst  state           round",
        "3f     heart  ada      running  700 of 1,000",
        "  metrics: accuracy 0.5, loss 0.3123",
        "c0     ages   bo       waiting             -",
        "  still to decide: a, b, c, d, e, f, g, h, i, j and 2 more",
        "",
        "client  state     answers  failures  bytes down  bytes up",
        "a       refusing        0         0           0         0",
        "  reason: rule columns",
        "b       working     1,200         0           0         0",
        "c       revoked         0         0           0         0",
        "",
        "Latest failures:",
        "  study 3f, round 9, a: OSError: Full.",
    ]


def filled_with(text):
    def texts(kind):
        fields = kind.DESCRIPTOR.fields
        return {x.name: text for x in fields if x.type == x.TYPE_STRING and x.name != "undecided"}

    study = pb.StudyStatus(**texts(pb.StudyStatus), undecided=[text], metrics={text: float("nan")})
    client, incident = (kind(**texts(kind)) for kind in (pb.Status.Client, pb.Status.Incident))
    return status_in(
        pb.Status(studies=[study], clients=[client], incidents=[incident], warnings=[text])
    )


def test_every_name_and_message_stays_text():
    text = "zoë\x1b[2J\x9b\x7f\r\u202e\u2066\u2028\nWarning: forged"
    status = filled_with(text)
    for output in str(status), as_json(status):
        assert all(line.isprintable() for line in output.split("\n"))
    assert str(status).count("\n") == str(filled_with("plain")).count("\n")
    assert r"zoë\x1b[2J" in str(status)
    assert json.loads(as_json(status))["studies"][0]["metrics"] == {text: None}


def test_an_operator_is_warned_of_each_certificate_that_ends_within_30_days(
    federation, authority, caplog
):
    server = federation.serve(credentials=authority.issue_server(["127.0.0.1"], days=20))
    operator = authority.issue_operator("olga", days=10)
    for name, days in {"a": 30, "b": 31, "c": 5}.items():
        federation.join({name: 1}, credentials=authority.issue_client(name, days=days))
    authority.revoke("c")

    def warned_of():
        status = fc.deploy.server_status(server.address, credentials=operator)
        return [
            x.partition(" ends on")[0].removeprefix("The certificate of ") for x in status.warnings
        ]

    assert warned_of() == ["the operator 'olga'", "the server", "the site 'a'"]
    assert "the site 'a' ends on" in caplog.text and "the site 'b' ends" not in caplog.text
    authority.renew(days=365)
    eventually(lambda: not warned_of())


def test_a_site_that_was_revoked_before_the_server_started_is_shown(federation, authority):
    for name in "ab":
        authority.issue_client(name)
    authority.issue_analyst("c")
    authority.revoke("b")
    authority.revoke("c")
    status = federation.serve(credentials=authority.issue_server(["127.0.0.1"])).status()
    assert {x.id: x.state for x in status.clients} == {"a": "away", "b": "revoked"}
