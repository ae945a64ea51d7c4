"""The guide to a standing federation, followed to the letter, in processes with mutual TLS."""

import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from deploy.support import Federation, eventually

import fedcontract as fc
from fedcontract.cli.main import main

GUIDE = Path(__file__).parents[2] / "docs/guides/federation.md"
BLOCK = re.compile(r"^```(sh|toml|py)\n(?:# (\S+)\n)?(.*?)^```$", re.MULTILINE | re.DOTALL)
SITES = "north", "south"


def patients(seed):
    random = np.random.default_rng(seed)
    age = random.integers(30, 80, 200)
    table = {"age": age, "sex": random.choice(["Female", "Male"], 200)}
    table["pressure"] = random.integers(100, 160, 200)
    return pd.DataFrame(table | {"ill": np.where(random.normal(age, 5) > 55, "yes", "no")})


class Reader:
    """Plays every part. The operator and the analyst share a folder, and each site has its own."""

    def __init__(self, federation, monkeypatch, capsys):
        self.federation, self.monkeypatch, self.capsys = federation, monkeypatch, capsys
        self.address, self.names, self.printed = "127.0.0.1:0", {}, {}

    def follow(self, kind, file, text):
        text = text.replace("hub.example.org:7878", self.address)
        if file == "site.toml":
            for seed, site in enumerate(SITES):
                shutil.copytree(f"certs/clients/{site}", f"at-{site}/{site}")
                Path(f"at-{site}", file).write_text(text.replace("north", site))
                patients(seed).to_csv(f"at-{site}/training.csv", index=False)
                patients(10 + seed).to_csv(f"at-{site}/held-out.csv", index=False)
        elif file:
            Path(file).write_text(text)
        elif kind == "py":
            exec(text, self.names)
        else:
            for line in text.replace("\\\n", "").splitlines():
                self.type(shlex.split(line.replace("hub.example.org", "127.0.0.1"))[1:])

    def type(self, words):
        if words[0] == "serve":
            for folder in ("server", "analysts/research", "operators/it"):
                shutil.copytree(f"certs/{folder}", Path(folder).name)
            flags = "--address", self.address
            server = self.federation.spawn(
                "-m", "fedcontract", *words, *flags, stdout=-1, text=True
            )
            self.address = server.stdout.readline().split()[-1]
        elif "site.toml" in words:
            for site in SITES:
                with contextlib.chdir(f"at-{site}"):
                    self.at_a_site(words)
        else:
            if words[0] == "list":
                eventually(lambda: all(site in self.run(words) for site in SITES))
            self.run(words)

    def at_a_site(self, words):
        if words[0] == "site":
            self.federation.spawn("-m", "fedcontract", *words)
        elif words[-1] == "ID":
            self.run([*words[:-1], *(x.id for x in fc.deploy.Approvals("site.toml").waiting())])
        else:
            self.run(words)

    def run(self, words):
        self.monkeypatch.setattr(sys, "argv", ["fedcontract", *words])
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = self.capsys.readouterr()
        assert not ended.value.code, err
        self.printed["show" if "show" in words else words[0]] = out
        return out


def test_the_guide_leads_to_statistics_a_model_and_a_record(tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("heart", None))
    with Federation() as federation:
        reader = Reader(federation, monkeypatch, capsys)
        for block in BLOCK.findall(GUIDE.read_text(encoding="utf-8")):
            reader.follow(*block)
        for site in SITES:
            (kept,) = eventually(lambda s=site: list(Path(f"at-{s}").rglob("*.safetensors")))
            assert kept.read_bytes() == Path("heart.safetensors").read_bytes()

    tables = {site: f"at-{site}/training.csv" for site in SITES}
    simulated = fc.simulation.datasets.from_schema(fc.Schema.from_toml("heart.toml"), tables)
    expected = fc.analytics.glm(simulated, reader.names["formula"], family="binomial")
    np.testing.assert_allclose(reader.names["fit"].params, expected.params, rtol=1e-9)
    assert all(word in reader.printed["show"] for word in ("research", "pressure", "held-out"))
    assert float(re.findall(r"eval/accuracy ([\d.]+\d)", reader.printed["follow"])[-1]) > 0.8
    assert re.search(r"finished.*10 of 10", reader.printed["status"])
    (page,) = Path("at-north").rglob("*.html")
    assert "research" in page.read_text(encoding="utf-8")
