"""What a round leaves unchanged in a client's state, a site keeps once for all its states."""

import collections
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from deploy.contracts import clients
from deploy.support import eventually

import fedcontract as fc
from fedcontract.executors.remote import Remote

SAVED = Path(__file__).with_name("saved")
STATE = collections.OrderedDict(count=np.float32, table=fc.TensorType(np.float32, [1100]))


@fc.federated_computation(clients(np.float32), clients(STATE))
def count(data, client_states):
    """Each client adds its data, and the last number of its table, to its count."""
    last = fc.federated_map(fc.arrays.max, client_states.table)
    counts = fc.federated_map(lambda x, y, z: x + y + z, (client_states.count, data, last))
    kept = fc.federated_zip(collections.OrderedDict(count=counts, table=client_states.table))
    return {"total": fc.federated_sum(counts), "client_states": kept}


def first(value):
    return {"a": {"count": 0.0, "table": np.full(1100, value, np.float32)}}


@pytest.mark.parametrize("on_disk", [True, False])
def test_it_is_written_once(federation, tmp_path, on_disk):
    federation.serve()
    site = federation.join({"a": 1.0}, work_dir=tmp_path if on_disk else None)
    states, written = first(2), set()
    for number in range(1, 12):
        result = count(site, states)
        states = result["client_states"]
        assert result["total"] == 3 * number
        written |= {(x, x.stat().st_mtime_ns) for x in tmp_path.glob("states/*.npy")}
    assert len(written) == on_disk
    assert all(x.stat().st_size < 400 for x in tmp_path.glob("states/*.state"))
    assert os.name == "nt" or not any(x.stat().st_mode & 0o077 for x, _ in written)


def test_it_outlasts_a_restart_and_goes_with_the_last_state_that_names_it(federation, tmp_path):
    federation.serve()
    site = federation.join({"a": 1.0}, work_dir=tmp_path, stop=(stop := threading.Event()))
    try:
        states = count(site, first(3))["client_states"]
        kept = set(tmp_path.glob("states/*.npy"))
        lost = count(site, first(4))["client_states"]
    finally:
        stop.set()
    eventually(lambda: not federation.server.clients)
    site = federation.join({"a": 1.0}, work_dir=tmp_path)
    assert count(site, lost)["total"] == 10
    for path in tmp_path.glob("states/*.state"):
        if not any(x.stem.encode() in path.read_bytes() for x in kept):
            path.unlink()
    for _ in range(10):
        states = (result := count(site, states))["client_states"]
    assert result["total"] == 44
    assert set(tmp_path.glob("states/*.npy")) == kept


@pytest.mark.parametrize("harm", ["missing", "flipped", None])
def test_a_state_of_format_2_opens_unless_its_array_is_damaged(federation, tmp_path, harm):
    """It is the count 41 and a table of 0.25, under the token "saved"."""
    (path,) = shutil.copytree(SAVED / "v2", tmp_path / "states").glob("*.npy")
    if harm:
        path.unlink() if harm == "missing" else path.write_bytes(path.read_bytes()[:-1] + b"\1")
    federation.serve()
    site = federation.join({"a": 1.0}, work_dir=tmp_path, share_errors=True)
    if harm:
        with pytest.raises(fc.deploy.QuorumError, match=f"is damaged: .*{path.name}"):
            count(site, {"a": Remote("saved")})
    else:
        assert count(site, {"a": Remote("saved")})["total"] == 42.25
