"""The ResNet-18 example, in a simulation and at sites that have none of its code."""

import gzip
import json
import runpy
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from deploy.support import Federation, events
from flower.support import free_address

import fedcontract as fc

EXAMPLE = Path(__file__).parents[2] / "examples/resnet18"

# `fedcontract client`, which lists the files of all its modules when it ends.
SITE = """
import atexit, json, pathlib, runpy, sys

@atexit.register
def list_modules():
    files = {name: str(vars(x).get("__file__")) for name, x in list(sys.modules.items()) if x}
    pathlib.Path("modules.json").write_text(json.dumps(files))

runpy.run_module("fedcontract", run_name="__main__")
"""


@pytest.fixture
def command(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)

    def run(script, *arguments):
        runpy.run_path(str(EXAMPLE / script))["main"](list(map(str, arguments)))

    return run


@pytest.fixture
def _one_thread(monkeypatch):
    """A convolution's rounding depends on the threads, and training magnifies it."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def write_cifar(folder, count):
    """Dark images of class 0, and light ones of class 1."""
    labels = np.arange(count, dtype=np.uint8) % 2
    images = np.random.default_rng(0).integers(0, 100, (count, 3072), np.uint8)
    records = np.column_stack([labels, images + 150 * labels[:, None]])
    records.tofile(folder / "data_batch_1.bin")
    records[:4].tofile(folder / "test_batch.bin")


@pytest.mark.usefixtures("_one_thread")
def test_sites_without_the_class_or_tensorflow_end_at_the_simulations_weights(command, tmp_path):
    write_cifar(tmp_path, 13)
    command("split.py", tmp_path, tmp_path)
    (tmp_path / "sites/west.npz").unlink()  # With two sites, the order of answers has no effect.
    training = ["train.py", tmp_path, "--rounds", 2, "--output"]
    command(*training, tmp_path / "simulated.pt")

    authority, address = fc.deploy.Authority(tmp_path / "certs"), free_address()
    serving = ["--serve", authority.issue_server(["127.0.0.1"]), "--address", address]
    with Federation() as federation:
        sites = {}
        for name in ("north", "south"):
            (home := tmp_path / name).mkdir()
            flags = ["--credentials", authority.issue_client(name), "--work-dir", "work"]
            flags += ["--data", tmp_path / f"sites/{name}.npz", "--no-shuffle", "--patience", 300]
            sites[home] = federation.spawn("-c", SITE, "client", address, *flags, cwd=home)
        # The server would wait for ever for a site that has failed.
        arguments = [*training, tmp_path / "deployed.pt", *serving]
        (server := threading.Thread(target=command, args=arguments, daemon=True)).start()
        assert [site.wait(600) for site in sites.values()] == [0, 0]
        server.join(600)

    for home in sites:
        modules = json.loads((home / "modules.json").read_text())
        assert "torch" in modules
        assert not {"tensorflow", "keras", "torchvision", "model"} & modules.keys()
        assert not any(file.startswith(str(EXAMPLE)) for file in modules.values())
        assert [len(events(home / "work", name)) for name in ("admitted", "sent")] == [1, 2]
    simulated, deployed = (torch.load(tmp_path / f"{x}.pt") for x in ("simulated", "deployed"))
    torch.testing.assert_close(deployed, simulated, rtol=1e-5, atol=1e-6)
    assert sum(x.numel() for x in deployed.values()) > 11_000_000
    # Twenty BatchNorm layers have each seen a batch in both rounds.
    assert [x.item() for x in deployed.values() if x.dtype == torch.int64] == [2] * 20
    torch.manual_seed(0)
    first = runpy.run_path(str(EXAMPLE / "model.py"))["ResNet18"]().state_dict()
    assert not any(torch.equal(first[name], trained) for name, trained in deployed.items())


def test_fashion_mnist_is_dealt_to_three_sites_in_cifars_shape(command, tmp_path, capsys):
    with pytest.raises(SystemExit):
        command("split.py", tmp_path, tmp_path / "out")
    assert "neither CIFAR-10's" in capsys.readouterr().err

    labels = np.arange(10, dtype=np.uint8)
    files = {
        "images-idx3": struct.pack(">4I", 0x803, 10, 28, 28) + labels.repeat(28 * 28).tobytes(),
        "labels-idx1": struct.pack(">2I", 0x801, 10) + labels.tobytes(),
    }
    for name, content in files.items():
        for prefix in ("train", "t10k"):
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    command("split.py", tmp_path, tmp_path / "out", "--examples", 3)
    expected = {"test": [0, 1, 2], "sites/north": [0, 3, 6], "sites/west": [2, 5, 8]}
    for name, own in expected.items():
        with np.load(tmp_path / f"out/{name}.npz") as arrays:
            assert arrays["x"].shape == (3, 3, 32, 32)
            assert arrays["y"].tolist() == arrays["x"][:, 2, 9, 9].tolist() == own
