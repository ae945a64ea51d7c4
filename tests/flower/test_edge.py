"""Edge clients: TLS, large models, and a server that comes back."""

import errno
import inspect
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flower.support import (
    Gathering,
    add_own_number,
    client_fn_of,
    edge,
    free_address,
    model,
    run,
)

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.deploy.payloads import Payload
from fedcontract.flower.server.strategy import FedAvg

ALONE = {"min_available_clients": 1, "min_fit_clients": 1, "fraction_evaluate": 0}


@pytest.fixture
def authority(tmp_path):
    return fc.deploy.Authority(tmp_path / "certs")


@pytest.fixture
def certificates(authority):
    folder = authority.issue_server(["127.0.0.1"])
    return tuple((folder / name).read_bytes() for name in ("ca.pem", "cert.pem", "key.pem"))


def join(address, **options):
    options = {"max_wait_time": 20, "node_config": {"partition-id": 1}} | options
    fl.client.start_client(
        server_address=address, client_fn=client_fn_of(add_own_number), **options
    )


def test_plain_text_works_with_a_warning_and_the_default_is_loopback(caplog):
    run(edge, add_own_number, count=1)
    assert "The server speaks plain text" in caplog.text
    assert "The connection is plain text" in caplog.text
    default = inspect.signature(fl.server.start_server).parameters["server_address"].default
    assert default == "127.0.0.1:8080"


def test_root_certificates_alone_give_one_way_tls(certificates, caplog):
    options = {"client_options": lambda _: {"root_certificates": certificates[0]}}
    _, models = run(
        edge, add_own_number, 2, engine_options=options | {"certificates": certificates}
    )
    np.testing.assert_allclose(models[-1], [[2 / 3, 2 / 3]])
    assert "plain text" not in caplog.text


def test_mutual_tls_admits_only_the_name_in_a_certificate(authority, certificates, tmp_path):
    address, folder = free_address(), authority.issue_client("st-mary")
    trusting = {"root_certificates": folder / "ca.pem"}
    known = trusting | {"client_certificates": (folder / "cert.pem", folder / "key.pem")}
    with ThreadPoolExecutor(1) as threads:
        history = threads.submit(
            fl.server.start_server,
            server_address=address,
            strategy=Gathering(**ALONE),
            certificates=certificates,
            require_client_certificates=True,
            revoked=tmp_path / "certs" / "server" / "revoked.txt",
        )
        try:
            with pytest.raises(PermissionError):
                join(address, **known, client_id="st-luke")
            with pytest.raises(ConnectionError):
                join(address, **trusting, max_wait_time=0.3)
        finally:
            join(address, **known)
    assert history.result().metrics_distributed_fit["ids"] == [(1, ["st-mary"])]


def test_model_passes_in_chunks_however_low_the_limit_on_messages(monkeypatch):
    def measured(payload, size, chunks=Payload.chunks):
        for chunk in chunks(payload, size):
            sizes.append(len(chunk))
            yield chunk

    sizes, low, first = [], {"grpc_max_message_length": 1000}, np.arange(10_000.0)
    monkeypatch.setattr(Payload, "chunks", measured)
    options = {"engine_options": low | {"client_options": lambda _: low}, "fraction_evaluate": 0}
    _, models = run(edge, add_own_number, 2, initial_parameters=model(first), **options)
    np.testing.assert_allclose(models[-1], [first + 2 / 3])
    assert max(sizes) == 1000 and sum(sizes) > 4 * first.nbytes


def test_client_outlasts_a_server_that_fails_and_resumes(tmp_path):
    def serve(address, last_round):
        def evaluate(number, arrays, config):
            if number > last_round:
                raise KeyboardInterrupt
            return float(arrays[0][0]), {}

        return fl.server.start_server(
            server_address=address,
            config=fl.server.ServerConfig(4, checkpoint_dir=tmp_path),
            strategy=FedAvg(**ALONE, evaluate_fn=evaluate),
        )

    with ThreadPoolExecutor(1) as threads:
        ended = threads.submit(join, address := free_address())
        with pytest.raises(KeyboardInterrupt):
            serve(address, last_round=2)
        history = serve(address, last_round=4)
    ended.result()
    assert history.losses_centralized == [(number, number) for number in range(5)]


class Twice(FedAvg):
    """Its round is no single call of the fleet, so each proxy is called by itself."""

    def configure_fit(self, server_round, parameters, client_manager):
        return 2 * super().configure_fit(server_round, parameters, client_manager)


@pytest.mark.parametrize("kind", [FedAvg, Twice])
def test_reply_that_the_servers_disk_cannot_hold_ends_the_run(monkeypatch, kind):
    def rollover(file, rollover=tempfile.SpooledTemporaryFile.rollover):
        if faults:
            raise faults.pop()
        rollover(file)

    faults = [OSError(errno.ENOSPC, "No space left on device")]
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", rollover)
    with pytest.raises(OSError, match=r"Cannot keep large arrays in .*No space left.*TMPDIR"):
        run(edge, add_own_number, 2, kind=kind, initial_parameters=model(np.zeros(2**16)))


def test_client_keeps_the_text_of_its_errors_in_its_own_log(caplog):
    def fit(number, arrays, config, state):
        return arrays, {0: 1}[number and "a patient's name"], {}

    (failure,) = run(edge, fit, 2)[0].failures
    assert failure.error_type == "KeyError" and "patient" not in failure.message + failure.traceback
    (record,) = (x for x in caplog.records if x.getMessage() == "The client failed in fit.")
    assert record.exc_info[1].args == ("a patient's name",)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"client": fl.client.NumPyClient()}, "either a client or a client_fn"),
        ({"transport": "rest"}, "is not offered"),
        ({"authentication_keys": (1, 2)}, "Use client_certificates"),
        ({"insecure": False}, "TLS needs root_certificates"),
        ({"client_certificates": (b"", b"")}, "TLS needs root_certificates"),
        ({"root_certificates": b"", "insecure": True}, "either root_certificates or insecure"),
        ({"root_certificates": b"no PEM"}, "not the bytes of a certificate"),
    ],
)
def test_clients_bad_argument_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        join(free_address(), **options)


def test_server_cannot_require_certificates_without_its_own():
    with pytest.raises(ValueError, match="certificates must be three"):
        fl.server.start_server(server_address=free_address(), require_client_certificates=True)
