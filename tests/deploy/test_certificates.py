"""The authority's folder, the server's list of clients, and certificates that are out of date."""

import datetime
import shutil
import socket
import ssl
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from deploy import contracts
from deploy.support import eventually

import fedcontract as fc
from fedcontract.cli.main import main
from fedcontract.deploy import credentials
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.credentials import enrolled
from fedcontract.deploy.serving import service

Credentials = fc.deploy.Credentials
HOUR = 3600


@pytest.fixture
def served(authority, tmp_path):
    """The server's own copy of its folder, with "a" enrolled and "b" revoked."""
    authority.issue_server(["127.0.0.1"])
    authority.issue_client("a")
    authority.issue_client("b")
    authority.revoke("b")
    return shutil.copytree(tmp_path / "certs/server", tmp_path / "served")


@pytest.fixture
def reissue(tmp_path):
    """Signs a certificate again, for other seconds from now or with another subject."""

    def reissue(path, start=-HOUR, end=HOUR, subject=None):
        old, now = (
            x509.load_pem_x509_certificate(path.read_bytes()),
            datetime.datetime.now(datetime.UTC),
        )
        start, end = (now + datetime.timedelta(seconds=x) for x in (start, end))
        builder = x509.CertificateBuilder(
            old.issuer,
            subject or old.subject,
            old.public_key(),
            old.serial_number,
            extensions=list(old.extensions),
        )
        key = serialization.load_pem_private_key(
            (tmp_path / "certs/authority/key.pem").read_bytes(), None
        )
        new = builder.not_valid_before(start).not_valid_after(end).sign(key, hashes.SHA256())
        path.write_bytes(new.public_bytes(serialization.Encoding.PEM))

    return reissue


@pytest.fixture
def let_a_day_pass(monkeypatch):
    """Moves the clock by which certificates are checked. TLS goes by the true one."""
    tomorrow = types.SimpleNamespace(now=lambda x: datetime.datetime.now(x) + datetime.timedelta(1))
    clock = types.SimpleNamespace(datetime=tomorrow, UTC=datetime.UTC)
    monkeypatch.setattr(service, "_REVOCATION_CHECK_SECONDS", 0.1)
    return lambda: monkeypatch.setattr(credentials, "datetime", clock)


@pytest.fixture
def certs(monkeypatch, capsys, tmp_path):
    """Runs the command, and returns its exit status and its output."""

    def certs(arguments):
        monkeypatch.setattr(sys, "argv", ["fedcontract", "certs", *arguments.split()])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return certs


def answer_to(federation, name, tmp_path):
    """The code that the server gives a client's request."""
    client = federation.by_hand(name, Credentials.load(tmp_path / "certs/clients" / name))
    try:
        client.connection.call("Describe", pb.Nothing(), 30)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_one_file_enrols_and_revokes(authority, served, tmp_path):
    own = Credentials.load(served)

    def after_copying():
        shutil.copy(tmp_path / "certs/server/revoked.txt", served)
        return enrolled(own)

    assert enrolled(own) == ["a"]
    for client in ("a", "b", "zoë # 3 "):
        authority.issue_client(client)
    assert after_copying() == ["a", "b", "zoë # 3 "]
    fc.deploy.Authority(tmp_path / "certs").revoke("a")
    authority.issue_client("c")
    assert after_copying() == ["b", "c", "zoë # 3 "]
    assert enrolled(Credentials(certificate=own.certificate, key=own.key)) is None


def test_clients_that_are_issued_at_once_are_all_enrolled(authority):
    own, names = Credentials.load(authority.issue_server(["localhost"])), list("abcdefgh")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(authority.issue_client, names))
    assert enrolled(own) == names


def test_no_part_of_a_list_passes_for_the_whole(served):
    path = served / "revoked.txt"
    whole = path.read_bytes()
    for size in range(len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"revoked\.txt"):
            enrolled(Credentials.load(served))
    path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))  # As Windows may save it.
    assert enrolled(Credentials.load(served)) == ["a"]


@pytest.mark.parametrize("slip", ["missing", "empty", "cut", "edited", "foreign"])
def test_nobody_gets_in_without_a_sound_list(federation, served, tmp_path, slip):
    federation.serve(credentials=served)
    path = served / "revoked.txt"
    whole = path.read_text()
    other = fc.deploy.Authority(tmp_path / "other").issue_server(["127.0.0.1"])
    path.unlink()
    if slip != "missing":
        slips = {
            "empty": "",
            "cut": whole[: whole.index("\n") + 1],
            "edited": "".join(x for x in whole.splitlines(True) if not x.endswith("# b\n")),
            "foreign": (other / "revoked.txt").read_text(),
        }
        path.write_text(slips[slip])
    assert [answer_to(federation, x, tmp_path) for x in "ab"] == ["UNAVAILABLE"] * 2
    with pytest.raises(ValueError, match=r"Copy server/revoked\.txt there again"):
        fc.deploy.Server("127.0.0.1:0", credentials=served)
    path.write_text(whole)
    assert [answer_to(federation, x, tmp_path) for x in "ab"] == ["OK", "PERMISSION_DENIED"]


def test_an_older_list_does_not_undo_a_revocation(federation, authority, served, tmp_path):
    older = (served / "revoked.txt").read_bytes()
    federation.serve(credentials=served)
    shutil.copy(authority.revoke("a"), served)
    assert answer_to(federation, "a", tmp_path) == "PERMISSION_DENIED"
    (served / "revoked.txt").write_bytes(older)
    assert answer_to(federation, "a", tmp_path) == "PERMISSION_DENIED"


def test_credentials_in_parts_need_the_list_too(federation, served, tmp_path):
    own, path = Credentials.load(served), served / "revoked.txt"
    parts = {"certificate": own.certificate, "key": own.key}
    for rest, reason in [
        ({"authority": own.authority}, "would let revoked clients in"),
        ({"authority": own.authority, "revoked": served / "mistyped.txt"}, "Cannot read"),
        ({"revoked": path}, "cannot tell which clients are revoked"),
    ]:
        with pytest.raises(ValueError, match=reason):
            fc.deploy.Server("127.0.0.1:0", credentials=Credentials(**parts, **rest))
    federation.serve(credentials=Credentials(**parts, authority=own.authority, revoked=path))
    assert answer_to(federation, "b", tmp_path) == "PERMISSION_DENIED"


def test_a_server_folder_with_an_unsigned_list_still_works(
    federation, served, reissue, tmp_path, caplog
):
    reissue(served / "cert.pem", subject=x509.Name.from_rfc4514_string("CN=fedcontract server"))
    (path := served / "revoked.txt").write_text("")
    federation.serve(credentials=served)
    assert "has no signature" in caplog.text
    assert (answer_to(federation, "b", tmp_path), enrolled(Credentials.load(served))) == (
        "OK",
        None,
    )
    serial = Credentials.load(tmp_path / "certs/clients/b").holder.serial
    path.write_text(f"{serial:x}  # b\n")
    assert [answer_to(federation, x, tmp_path) for x in "ab"] == ["OK", "PERMISSION_DENIED"]
    path.unlink()
    assert answer_to(federation, "b", tmp_path) == "UNAVAILABLE"
    shutil.copy(tmp_path / "certs/server/revoked.txt", served)
    assert enrolled(Credentials.load(served)) == ["a"]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("certs/clients/a/cert.pem", r"of the site 'a' expired on .*certs FOLDER --renew"),
        ("served/cert.pem", r"of the server expired on .*certs FOLDER --renew"),
        ("served/ca.pem", r"authority's certificate expired on .*certs FOLDER --renew"),
    ],
)
def test_a_certificate_that_expires_ends_an_open_connection(
    federation, served, reissue, let_a_day_pass, tmp_path, file, cause
):
    reissue(tmp_path / file)
    server = federation.serve(credentials=served)
    end = federation.start("a", 1, credentials=tmp_path / "certs/clients/a")
    server.wait_for(1, timeout=30)
    let_a_day_pass()
    with pytest.raises(PermissionError, match=cause):
        end.result(30)
    eventually(lambda: not server.clients)
    assert server.clients.absent() == {
        "a": "its certificate has expired" if "/a/" in file else "left"
    }


def test_a_client_stops_dialling_when_its_certificate_expires(
    federation, served, reissue, let_a_day_pass, tmp_path
):
    reissue(tmp_path / "certs/clients/a/cert.pem")
    server = federation.serve(credentials=served)
    end = federation.start("a", 1, credentials=tmp_path / "certs/clients/a")
    server.wait_for(1, timeout=30)
    server.close(dismiss=False)
    let_a_day_pass()
    with pytest.raises(PermissionError, match=r"of the site 'a' expired on .*certs FOLDER --renew"):
        end.result(30)


@pytest.mark.parametrize("file", ["cert.pem", "ca.pem"])
@pytest.mark.parametrize(("start", "cause"), [(-2 * HOUR, "expired on"), (HOUR, "holds only from")])
def test_neither_end_starts_out_of_date(served, reissue, tmp_path, file, start, cause):
    for folder in (served, tmp_path / "certs/clients/a"):
        reissue(folder / file, start, start + HOUR)
        with pytest.raises(ValueError, match=f"{cause} .* Unless a clock is wrong"):
            Credentials.load(folder)


@pytest.mark.parametrize("start", [-2 * HOUR, HOUR])
def test_a_client_does_not_trust_a_server_that_is_out_of_date(
    federation, served, reissue, tmp_path, start
):
    reissue(served / "cert.pem", start, start + HOUR)
    server = grpc.server(federation.threads)  # Ours would not start.
    own = [(served / name).read_bytes() for name in ("key.pem", "cert.pem")]
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([own]))
    server.start()
    federation.callback(lambda: server.stop(None).wait())
    end = federation.start("a", 1, f"127.0.0.1:{port}", credentials=tmp_path / "certs/clients/a")
    with pytest.raises(ConnectionError, match=r"Cannot trust .*(clock|out of date)"):
        end.result(30)


def test_a_client_ends_if_the_server_rejects_its_certificate(federation, served, tmp_path):
    other = fc.deploy.Authority(tmp_path / "other").issue_client("a")
    with (other / "ca.pem").open("ab") as file:
        file.write((served / "ca.pem").read_bytes())
    federation.serve(credentials=served)
    with pytest.raises(PermissionError, match="does not accept this certificate"):
        federation.start("a", 1, credentials=other).result(30)


@pytest.mark.parametrize("rest", ["--client c", "--revoke a", "--revoke a --server localhost"])
def test_a_mistyped_folder_is_refused_and_not_made(certs, tmp_path, rest):
    status, output = certs(f"cetrs {rest}")
    assert status == 1 and "There is no authority in cetrs" in output
    assert not list(tmp_path.iterdir())


def test_the_command_says_when_it_makes_an_authority_and_what_to_copy(certs, federation):
    assert "Made a new authority in certs" in certs("certs --server 127.0.0.1")[1]
    assert "Made" not in certs("certs --server 127.0.0.1")[1]
    assert "revoked.txt to the server's credentials" in certs("certs --client a")[1]
    federation.serve(credentials="certs/server")
    assert contracts.total(federation.join({"a": 4}, credentials="certs/clients/a")) == 4


@pytest.mark.parametrize("lost", ["ca.pem", "key.pem", "revoked.txt", "issued", ""])
def test_an_authority_that_is_partly_there_is_left_as_it_is(served, tmp_path, lost):
    (tmp_path / "certs/authority" / lost).rename(tmp_path / "elsewhere")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"lacks {lost}" if lost else "not their authority"):
        fc.deploy.Authority(tmp_path / "certs")
    assert contents(tmp_path) == before


def test_an_authority_is_neither_made_in_a_party_s_folder_nor_opened_with_another_key(
    served, tmp_path
):
    with pytest.raises(ValueError, match="not their authority"):
        fc.deploy.Authority(served)
    shutil.copy(served / "key.pem", tmp_path / "certs/authority")
    with pytest.raises(ValueError, match="does not belong"):
        fc.deploy.Authority(tmp_path / "certs")


def renewed(authority, *names, **options):
    return sorted(map(str, authority.renew(*names, **options)))


def certificate_in(folder):
    return x509.load_pem_x509_certificate((folder / "cert.pem").read_bytes())


def hosts_and_days(folder):
    own = certificate_in(folder)
    hosts = [x.value for x in own.extensions if isinstance(x.value, x509.SubjectAlternativeName)]
    left = own.not_valid_after_utc - datetime.datetime.now(datetime.UTC)
    return [str(host.value) for names in hosts for host in names], left.days + 1


def test_a_renewal_keeps_hosts_and_lengths_and_revives_nobody(authority, served, tmp_path):
    server = authority.issue_server(["zoë.example", "::1"], days=100)
    guest, before = authority.issue_analyst("a", days=40), certificate_in(server)
    assert renewed(authority) == ["the analyst 'a'", "the server", "the site 'a'"]
    assert certificate_in(server).public_key() != before.public_key()
    assert hosts_and_days(server) == (["xn--zo-ija.example", "::1"], 100)
    assert hosts_and_days(guest) == ([], 40)
    assert renewed(authority, role="analyst", days=50) == ["the analyst 'a'"]
    assert hosts_and_days(guest) == ([], 50)
    files = contents(tmp_path)
    for name, cause in [("b", "is revoked"), ("c", "no certificate"), ("a", "analyst, site")]:
        with pytest.raises(ValueError, match=cause):
            authority.renew("server", name)
    assert contents(tmp_path) == files
    assert enrolled(Credentials.load(server)) == ["a"]


def test_the_records_of_an_earlier_release_are_renewed(authority, tmp_path):
    saved = Path(__file__).parent / "saved/authority_records"
    shutil.copytree(saved, tmp_path / "certs/authority", dirs_exist_ok=True)
    assert renewed(authority) == ["the server", "the site 'north'", "the site 'west'"]
    assert hosts_and_days(tmp_path / "certs/server") == (["127.0.0.1", "localhost", "::1"], 365)
    assert enrolled(Credentials.load(tmp_path / "certs/server")) == ["north", "west"]


def test_the_command_renews_and_revokes_by_role(certs, tmp_path):
    certs("certs --server localhost --client a --analyst a --operator o")
    assert "more than one role" in certs("certs --revoke a")[1]
    assert "Revoked a" in certs("certs --revoke a --role analyst")[1]
    assert "Renewed 3." in certs("certs --renew")[1]
    assert "Renewed 2." in certs("certs --renew server o --days 9")[1]
    assert hosts_and_days(tmp_path / "certs/operators/o") == ([], 9)
    assert "--role is for" in certs("certs --client b --role analyst")[1]


def shown_by(server, own):
    """The serial number of the certificate that a server shows to a new connection."""
    context = ssl.create_default_context(cafile=own / "ca.pem")
    context.load_cert_chain(own / "cert.pem", own / "key.pem")
    context.set_alpn_protocols(["h2"])
    host, port = server.address.split(":")
    with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as tls:
        return int(tls.getpeercert()["serialNumber"], 16)


def test_a_running_server_takes_its_renewal_once_it_is_whole(
    federation, authority, served, reissue, let_a_day_pass, tmp_path, caplog
):
    reissue(served / "cert.pem")
    server, site = federation.serve(credentials=served), tmp_path / "certs/clients/a"
    clients, first = federation.join({"a": 3}, credentials=site), shown_by(server, site)
    ((holder, new),) = authority.renew("server").items()
    shutil.copy(new / "cert.pem", served)
    assert shown_by(server, site) == first and "stay in use: The key does not" in caplog.text
    shutil.copy(new / "key.pem", served)
    assert shown_by(server, site) == holder.serial != first
    let_a_day_pass()
    assert contracts.total(clients) == 3


def test_a_folder_is_followed_only_to_its_own_party_and_authority(authority, tmp_path, caplog):
    folder = shutil.copytree(authority.issue_client("a"), tmp_path / "own")
    own, foreign = Credentials.load(folder), fc.deploy.Authority(tmp_path / "other")
    for wrong in (
        authority.issue_analyst("a"),
        authority.issue_client("b"),
        foreign.issue_client("a"),
    ):
        shutil.copytree(wrong, folder, dirs_exist_ok=True)
        assert own.current() is own.current() is own
    assert caplog.text.count("stay in use") == 3
    shutil.copytree(authority.issue_client("a"), folder, dirs_exist_ok=True)
    assert own.current() == Credentials.load(folder) != own


@pytest.mark.parametrize("end", [HOUR, -HOUR])
def test_the_authority_outlasts_what_it_issues(federation, served, reissue, certs, tmp_path, end):
    reissue(tmp_path / "certs/authority/ca.pem", -2 * HOUR, end)
    assert "The authority now holds until" in certs("certs --renew server")[1]
    new = Credentials.load(tmp_path / "certs/server")
    assert credentials.end_of(new.authority) > credentials.end_of(new.certificate)
    federation.serve(credentials=new)
    assert answer_to(federation, "a", tmp_path) == "OK"  # It has yet to get a new folder.


def test_a_site_and_an_analyst_outlast_their_first_certificates(
    federation, authority, served, reissue, let_a_day_pass, tmp_path
):
    site, analyst = tmp_path / "certs/clients/a", authority.issue_analyst("ann")
    for folder in site, analyst:
        reissue(folder / "cert.pem")
    server = federation.serve(credentials=served, work_dir=tmp_path / "work")
    federation.join({"a": 1}, credentials=site)
    federation.join({"c": 2}, credentials=authority.issue_client("c"))
    with fc.deploy.connect(server.address, credentials=analyst) as connection:
        assert contracts.total(connection.clients) == 3 and server.status().warnings
        authority.renew("a", "ann")
        eventually(lambda: not server.status().warnings)
        let_a_day_pass()
        assert contracts.total(connection.clients) == 3
