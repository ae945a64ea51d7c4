"""The public data sets, from small files in their formats and from a loopback server."""

import gzip
import http.server
import lzma
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fedcontract.simulation import datasets
from fedcontract.simulation.datasets import downloads

SAMPLES = Path(__file__).with_name("sqlite")
PLAYS = (SAMPLES / "shakespeare.sqlite").read_bytes()
PACKED = lzma.compress(PLAYS, lzma.FORMAT_ALONE)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        status, body, length = self.server.reply
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for the origin in every test, so that none can reach outside."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = [], (200, PACKED, None)
        monkeypatch.setattr(downloads, "ORIGIN", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def column(data, client, name):
    return [row[name] for row in data.create_tf_dataset_for_client(client).as_numpy_iterator()]


def test_emnist_has_digits_or_all_characters():
    train, test = datasets.emnist.load_data(cache_dir=SAMPLES)
    assert train.client_ids == test.client_ids == ["f0000_14", "f0001_41", "f0002_07"]
    assert list(train.element_type_structure.items()) == [
        ("label", tf.TensorSpec([], tf.int32)),
        ("pixels", tf.TensorSpec([28, 28], tf.float32)),
    ]
    assert column(test, "f0001_41", "label") == [7, 0]
    train, _ = datasets.emnist.load_data(False, str(SAMPLES))
    assert column(train, "f0003_22", "label") == [11, 37]
    image = np.ones((28, 28))
    image[9, 4:24], image[:2, 1] = 0, 0.5
    np.testing.assert_array_equal(column(train, "f0003_22", "pixels")[1], image)


def test_cifar100_has_byte_images_and_two_labels(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3))
    source = datasets.TestClientData(
        {x: {"label": [99], "image": image[None], "coarse_label": [int(x)]} for x in "01"}
    )
    path = tmp_path / "cifar100.sqlite"
    datasets.save_to_sql_client_data("01", source.create_tf_dataset_for_client, path)
    database = sqlite3.connect(path, isolation_level=None)
    for table in ("examples", "client_metadata"):
        database.execute(f"UPDATE {table} SET split_name = iif(client_id = '0', 'train', 'test')")
    database.close()
    _, test = datasets.cifar100.load_data(cache_dir=tmp_path)
    (row,) = test.create_tf_dataset_for_client("1")
    assert [(name, x.dtype) for name, x in row.items()] == [
        ("coarse_label", tf.int64),
        ("image", tf.uint8),
        ("label", tf.int64),
    ]
    np.testing.assert_array_equal(row["image"], image)


def test_a_download_shows_progress_and_happens_once(server, tmp_path, capsys):
    for _ in range(2):
        train, test = datasets.shakespeare.load_data(cache_dir=tmp_path / "cache")
    assert server.requests == ["/shakespeare.sqlite.lzma"]
    assert "100%" in capsys.readouterr().err
    assert [len(column(x, "THE_FIRST_PLAY_KING", "snippets")) for x in (train, test)] == [3, 1]
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["shakespeare.sqlite"]


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param((200, PACKED[:-40], len(PACKED)), id="interrupted"),
        pytest.param((200, b"", None), id="empty"),
        pytest.param((200, b"<html>Sign in to this network</html>", None), id="portal"),
        pytest.param((200, lzma.compress(b""), None), id="no tables"),
        pytest.param((200, lzma.compress(PLAYS[:8192] + bytes(4096)), None), id="damaged"),
        pytest.param((404, b"", None), id="missing"),
    ],
)
def test_a_bad_download_leaves_the_cache_clean(server, tmp_path, reply):
    good, server.reply = server.reply, reply
    with pytest.raises(OSError, match=r"Could not get shakespeare\.sqlite"):
        datasets.shakespeare.load_data(tmp_path)
    assert list(tmp_path.iterdir()) == []
    server.reply = good
    assert len(datasets.shakespeare.load_data(tmp_path)[0].client_ids) == 3


def test_with_no_network_the_error_says_where_to_put_the_file(server, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.setattr("urllib.request.urlopen", offline)
    with pytest.raises(OSError, match="unreachable") as error:
        datasets.shakespeare.load_data(tmp_path)
    archive = tmp_path / "shakespeare.sqlite.lzma"
    assert f"{downloads.ORIGIN}/{archive.name} and put it at {archive}" in str(error.value)
    archive.write_bytes(PACKED)
    assert len(datasets.shakespeare.load_data(tmp_path)[0].client_ids) == 3


IMAGES = bytes([0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 3, 1, 2, 3, 4, 5, 255])
LABELS = bytes([0, 0, 8, 1, 0, 0, 0, 2, 7, 9])


def write_idx(folder, prefix="", test="t10k", pack=bytes, suffix=""):
    for split, labels in (("train", LABELS), (test, LABELS[:-1] + b"\0")):
        (folder / f"{prefix}{split}-images-idx3-ubyte{suffix}").write_bytes(pack(IMAGES))
        (folder / f"{prefix}{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(labels))


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_become_arrays_to_partition(tmp_path, pack, suffix):
    write_idx(tmp_path, pack=pack, suffix=suffix)
    (images, labels), (_, test_labels) = datasets.load_idx(tmp_path)
    assert images.tolist() == [[[1, 2, 3]], [[4, 5, 255]]]
    assert (labels.tolist(), test_labels.tolist()) == ([7, 9], [7, 0])
    assert len(datasets.partition((images, labels), 2).client_ids) == 2


def test_a_folder_of_several_idx_data_sets_needs_a_prefix(tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        datasets.load_idx(tmp_path)
    write_idx(tmp_path, "digits-", "test")
    write_idx(tmp_path, "letters-", "test")
    with pytest.raises(ValueError, match="prefix="):
        datasets.load_idx(tmp_path)
    assert datasets.load_idx(tmp_path, prefix="digits-")[1][1].tolist() == [7, 0]


def test_wide_idx_numbers_are_big_endian(tmp_path):
    (tmp_path / "a").write_bytes(bytes([0, 0, 0x0B, 1, 0, 0, 0, 2, 1, 0, 255, 254]))
    assert datasets.read_idx(tmp_path / "a").tolist() == [256, -2]


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", IMAGES[:6], IMAGES[:-1], IMAGES + b"\0", gzip.compress(IMAGES, mtime=0)[:-5]],
)
def test_a_damaged_idx_file_is_refused(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ValueError, match=r"damaged|no IDX file"):
        datasets.read_idx(tmp_path / "a")
