"""Large downloads and uploads at a server: their turns, and a disk that cannot hold them."""

import errno
import os
import re
import tempfile

import numpy as np
import pytest
from deploy import contracts

import fedcontract as fc

ENTRIES = 2**17
VECTOR = np.arange(ENTRIES)


@fc.federated_computation(contracts.clients(fc.TensorType(np.int64, [ENTRIES])))
def total(vectors):
    return fc.federated_sum(vectors)


@pytest.fixture
def fail_once(monkeypatch):
    """A function that has the next temporary file fail with this `errno`."""
    codes, make = [], tempfile.TemporaryFile

    def failing(*arguments, **options):
        if codes:
            raise OSError(codes[0], os.strerror(codes.pop()))
        return make(*arguments, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", failing)
    return codes.append


def test_an_answer_that_the_disk_cannot_hold_ends_the_call_whatever_the_quorum(
    federation, fail_once
):
    server = federation.serve(quorum=0.5)
    handles = federation.join({"a": VECTOR, "b": VECTOR, "c": VECTOR})
    folder = re.escape(tempfile.gettempdir())
    fail_once(errno.ENOSPC)
    with pytest.raises(OSError, match=f"Cannot keep large arrays in {folder}: .*No space.*TMPDIR"):
        total(handles)
    assert "DiskError" not in {x.type for x in server.status().incidents}
    np.testing.assert_array_equal(total(handles), 3 * VECTOR)


def test_an_answer_comes_again_if_the_server_had_too_many_files_open(federation, fail_once, caplog):
    federation.serve()
    handles = federation.join({"a": VECTOR})
    fail_once(errno.EMFILE)
    np.testing.assert_array_equal(total(handles), VECTOR)
    assert "Too many open files" in caplog.text
