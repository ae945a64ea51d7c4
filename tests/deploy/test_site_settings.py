"""A site's file as people type it gives the same settings, or a message that names the cause."""

import sys

import pytest

from fedcontract.cli.main import main
from fedcontract.deploy.site.settings import Settings

FILE = """\
address = "example.org:7878"
insecure = true
id = "north"

[data.training]
path = "data/training.csv"
columns = { Geschlecht = "sex" }
spellings.Geschlecht = { m = "Male", 2 = "Female" }

[policy]
min_cohort = 3
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "site.toml").write_bytes(text.encode())
        return Settings.read(tmp_path / "site.toml")

    return read


def test_paths_are_relative_to_the_file_and_approval_is_required(read, tmp_path):
    settings = read(FILE)
    source = settings.data[settings.default_data]
    assert source.path == tmp_path / "data" / "training.csv"
    assert source.aliases == {
        "Geschlecht": "sex",
        "Geschlecht=m": "sex=Male",
        "Geschlecht=2": "sex=Female",
    }
    assert settings.work_dir == tmp_path / "fedcontract-client-north"
    assert (settings.approval.required, settings.approval.waive) == (True, frozenset())


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", "\r\n"),
        ("address", "\ufeffaddress"),
        ('"data/training.csv"', r"'data\training.csv'"),
        ('"data/training.csv"', r'".\\data\\training.csv "'),
        ('7878"', '7878 "'),
        ("spellings.Geschlecht", "spellings.sex"),
    ],
)
def test_another_way_to_type_it_gives_the_same(read, clean, typed):
    assert read(FILE.replace(clean, typed)) == read(FILE)


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        ("data/training", r"data\training", "which is no path.*single quotes"),
        ("data/training", r"C:\Users\training", "line 6.*single quotes"),
        ("= true", "=\xa0true", r"line 2.*=\\xa0true"),
        ("true", "True", "line 2.*lower case"),
        ("true", '"false"', "insecure must be true or false"),
        ("insecure = true", "", "either credentials"),
        ("insecure = true", 'credentials = "nowhere"\nwork_dir = ""', "work_dir must be text"),
        ('insecure = true\nid = "north"', 'credentials = "nowhere"', "not a folder from"),
        ("example.org", "https://example.org", "An address is host:port"),
        ("address", "adress", "Did you mean address"),
        ("[policy]", "[polcy]", "Did you mean policy"),
        ("[policy]", "", r"In \[data.training\]: min_cohort belongs under \[policy\]"),
        ("min_cohort = 3", 'work_dir = "w"', "work_dir belongs above the first"),
        ("min_cohort", "min_cohrt", "Did you mean min_cohort"),
        ("= 3", '= "3"', r"In \[policy\]: min_cohort must be a whole number"),
        ("= 3", '= 3\n[approval]\nwaive = ["record_sum"]', "Did you mean record_sums"),
        ("= 3", "= 3\n[approval]\nrequired = 0", "required must be true or false"),
        ("[data.training]", "[data]", "a table for each data set"),
        ("columns =", 'reader = { x = ["age"] }\ncolumns =', "x is no reader option"),
        ("path =", "loader =", "describe a file"),
        ("{ Geschlecht =", "{ Ge.schlecht =", "A word with a dot goes in quotes"),
        ("insecure", 'default_data = "train"\ninsecure', "Did you mean training"),
        (FILE, "# Nothing.", "It is empty"),
    ],
)
def test_a_mistake_is_named(read, clean, typed, message):
    with pytest.raises(ValueError, match=f"site.toml: .*{message}"):
        read(FILE.replace(clean, typed))


def test_the_check_needs_no_server_and_finds_values_outside_a_schema(tmp_path, monkeypatch, capsys):
    def check(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedcontract", "site", "site.toml", *arguments])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.toml").write_text(FILE)
    assert "There is no file" in check("--check")[1]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/training.csv").write_text("Geschlecht\nm\nw\n")
    status, text = check("--check")
    assert (status, "except that min_cohort is 3" in text) == (0, True)
    (tmp_path / "schema.toml").write_text('[columns]\nsex = ["Female", "Male"]\n')
    status, text = check("--check", "--schema", "schema.toml")
    assert (status, "'w'" in text) == (1, True)
    assert not list(tmp_path.glob("fedcontract-client-*"))
