"""An array's content hash is never stale, and is worked out once for a sealed array."""

import hashlib

import ml_dtypes
import numpy as np
import pytest

from fedcontract.fingerprints.arrays import content_hash, is_sealed, seal

ARRAYS = [
    np.zeros(4, np.float32),
    np.zeros(4, np.int32),
    np.zeros((2, 2), np.float32),
    np.zeros((0, 3), np.float32),
    np.zeros((), np.float32),
    np.zeros(4, np.float16),
    np.zeros(4, ml_dtypes.bfloat16),
    np.arange(6.0).reshape(2, 3).T,
    np.array([b"ab", b"c"], object),
    np.array([b"a", b"bc"], object),
]


def test_the_hash_tells_dtypes_shapes_and_contents_apart_but_not_layouts():
    hashes = [content_hash(array) for array in ARRAYS]
    assert len(set(hashes)) == len(ARRAYS)
    assert [content_hash(seal(array)) for array in ARRAYS] == hashes
    assert content_hash(np.arange(3, dtype=">i4")) == content_hash(np.arange(3, dtype="<i4"))


def test_a_change_in_place_changes_the_hash_even_of_an_array_that_was_read_only():
    array = np.zeros(3)
    array.flags.writeable = False
    before = content_hash(array)
    array.flags.writeable = True
    array[0] = 1
    array.flags.writeable = False
    assert content_hash(array) != before


@pytest.mark.parametrize("array", ARRAYS)
def test_a_sealed_array_cannot_change_and_is_hashed_once(array, monkeypatch):
    kept = seal(array)
    assert seal(kept) is kept and not is_sealed(array) and not np.shares_memory(kept, array)
    with pytest.raises(ValueError, match="WRITEABLE"):
        kept.flags.writeable = True
    first = content_hash(kept)
    monkeypatch.delattr(hashlib, "sha256")
    assert content_hash(kept) == first
