"""A site's file, in TOML. Reading it opens no data and runs no code."""

from __future__ import annotations

import contextlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcontract import toml_files
from fedcontract.audit.policy import Policy
from fedcontract.deploy import protocol
from fedcontract.deploy.credentials import CERTIFICATE_FILE, holder_of
from fedcontract.deploy.participation import work_folder
from fedcontract.deploy.participation.archive import DEFAULT_MAX_BYTES
from fedcontract.escaping import printable

WITHIN_BUDGET, RECORD_SUMS = WAIVERS = "within_budget", "record_sums"
LAST_LINE = "# end"

_SETTINGS = {
    **dict.fromkeys(["address", "credentials", "id", "work_dir", "default_data"], str),
    "insecure": bool,
    "import": list,
    "max_archive_bytes": int,
    **dict.fromkeys(["data", "policy", "approval"], dict),
}
_OF_DATA = {"path": str, "loader": str, "reader": dict, "columns": dict, "spellings": dict}
_CODING = {"x", "y", "classes", "fill", "aliases"}
_OF_APPROVAL = {"required": bool, "waive": list, "max_waiting": int, "max_waiting_bytes": int}
_KINDS = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number above 0",
    list: "a list of texts, in [ ]",
    dict: "a table",
}
_SYNTAX = (
    "Text goes in straight quotes, true and false are in lower case, and a Windows path goes in "
    "single quotes, as in 'C:\\data\\ward.csv'."
)


@attrs.frozen(kw_only=True)
class Source:
    """Where a data set is: a file with its reader's options and a `DataFile`'s aliases, or code."""

    path: Path | None = None
    loader: str = ""
    reader: Mapping[str, Any] = attrs.field(factory=dict)
    aliases: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class ApprovalRules:
    """Which contracts wait for the officer, and how many may."""

    required: bool = True
    waive: frozenset[str] = attrs.field(default=frozenset(), converter=frozenset)
    max_waiting: int = 100
    max_waiting_bytes: int = 2**30


@attrs.frozen(kw_only=True)
class Settings:
    """What a site's file says. `docs/reference/site.md` has each setting."""

    folder: Path
    address: str
    credentials: Path | None
    client_id: str
    work_dir: Path
    data: Mapping[str, Source]
    default_data: str
    modules: tuple[str, ...]
    policy: Policy
    approval: ApprovalRules
    max_archive_bytes: int
    names_work_dir: bool

    @classmethod
    def read(cls, file: str | os.PathLike[str]) -> Settings:
        """The settings in a file. Any mistake in it is a `ValueError`."""
        return cls.parse(toml_files.contents(file), Path(file))

    @classmethod
    def parse(cls, contents: bytes, file: Path) -> Settings:
        """The settings in these bytes, with paths that are relative to the file."""
        try:
            return _settings(toml_files.tables_in(contents), file.absolute().parent)
        except (TypeError, ValueError) as error:
            hint = _hint(error, contents) if isinstance(error, tomllib.TOMLDecodeError) else ""
            cause = printable(f"{error!s:.1000}{hint}")
            raise ValueError(f"Cannot use the site's file {file}: {cause}") from error


def seems_cut_short(new: bytes, old: bytes) -> bool:
    """Whether a valid file may be only the start of one, which would lift the rules at its end."""
    if new.rstrip().lower().endswith(LAST_LINE.encode()):
        return False
    if old.startswith(new) and old.removeprefix(new).strip() and not new.endswith(b"\n"):
        return True
    now, before = (list(_keys_in(toml_files.tables_in(x))) for x in (new, old))
    if now[-1] not in before:
        return False
    lost = set(before[before.index(now[-1]) :]).difference(now)
    return any(key[0] != "approval" for key in lost)  # Without those, the officer is asked more.


def _keys_in(table: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for key, value in table.items():
        yield from _keys_in(value, (*path, key)) if isinstance(value, dict) else [(*path, key)]


def _hint(error: tomllib.TOMLDecodeError, contents: bytes) -> str:
    """Quote the line, which shows what an editor hides, such as a no-break space."""
    if (number := re.search(r"at line (\d+)", str(error))) is None:
        return "."
    line = contents.decode("utf-8-sig").split("\n")[int(number[1]) - 1]
    return f", which is {line.rstrip()!r:.100}. {_SYNTAX}"


def _settings(given: dict[str, Any], folder: Path) -> Settings:
    if not given:
        raise ValueError("It is empty.")
    _check(given, _SETTINGS)
    if "address" not in given:
        raise ValueError('It needs the server\'s address, as in address = "example.org:7878".')
    if ("credentials" in given) == given.get("insecure", False):
        raise ValueError(
            'It needs either credentials = "FOLDER", which fedcontract certs makes, '
            "or insecure = true for plain text."
        )
    protocol.host_and_port(address := given["address"].strip())
    credentials = _path(given, "credentials", folder)
    client_id = protocol.checked_id(given.get("id") or _name_in(credentials))
    data = _data_sets(given.get("data", {}), folder)
    default = given.get("default_data", next(iter(data)) if len(data) == 1 else "")
    toml_files.refuse_unknown([default] if default else [], data, "data set")
    with _within("policy"):
        rules = given.get("policy", {})
        _refuse_unknown(rules, attrs.fields_dict(Policy), "rule")
        policy = Policy(**rules)
    with _within("approval"):
        approval = ApprovalRules(**_check(given.get("approval", {}), _OF_APPROVAL))
        toml_files.refuse_unknown(approval.waive, WAIVERS, "waiver")
    return Settings(
        folder=folder,
        address=address,
        credentials=credentials,
        client_id=client_id,
        work_dir=_path(given, "work_dir", folder) or folder / work_folder.usual_name(client_id),
        data=data,
        default_data=default,
        modules=tuple(given.get("import", ())),
        policy=policy,
        approval=approval,
        max_archive_bytes=given.get("max_archive_bytes", DEFAULT_MAX_BYTES),
        names_work_dir="work_dir" in given,
    )


def _name_in(credentials: Path | None) -> str:
    """The site's name. Its certificate may have expired, and its officer still needs the folder."""
    if credentials is None:
        raise ValueError('A site with no certificate needs a name, as in id = "north".')
    try:
        return holder_of((credentials / CERTIFICATE_FILE).read_bytes()).name
    except (OSError, ValueError) as error:
        raise ValueError(f"credentials is not a folder from fedcontract certs: {error}") from error


def _data_sets(tables: dict[str, Any], folder: Path) -> dict[str, Source]:
    if not tables or not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError(
            'It needs a table for each data set, such as [data.training] with path = "ward.csv".'
        )
    sources = {}
    for name, table in tables.items():
        with _within(f"data.{name}"):
            sources[protocol.checked_name(name)] = _source(_check(table, _OF_DATA), folder)
    return sources


def _source(table: dict[str, Any], folder: Path) -> Source:
    if ("path" in table) == ("loader" in table):
        raise ValueError("Give either path or loader.")
    if "loader" in table and len(table) > 1:
        raise ValueError("reader, columns and spellings describe a file, so give its path.")
    if coding := sorted(table.get("reader", {}).keys() & _CODING):
        raise ValueError(f"{coding[0]} is no reader option. A study's schema says how to code.")
    columns = _texts(table.get("columns", {}), 'columns = { Alter = "age" }')
    aliases, own_names = dict(columns), {agreed: own for own, agreed in columns.items()}
    for name, spellings in table.get("spellings", {}).items():
        own = name if name in columns else own_names.get(name, name)
        for spelling, agreed in _texts(spellings, 'spellings.sex = { M = "Male" }').items():
            aliases[f"{own}={spelling}"] = f"{columns.get(own, own)}={agreed}"
    return Source(
        path=_path(table, "path", folder),
        loader=table.get("loader", "").strip(),
        reader=table.get("reader", {}),
        aliases=aliases,
    )


def _texts(table: Any, example: str) -> dict[str, str]:
    if not isinstance(table, dict) or any(type(x) not in (str, int) for x in table.values()):
        raise ValueError(
            f"Expected the file's own words and the study's, as in {example}, but found "
            f"{table!r:.200}. A word with a dot goes in quotes."
        )
    return {own: str(agreed) for own, agreed in table.items()}


def _path(table: dict[str, Any], key: str, folder: Path) -> Path | None:
    if key not in table:
        return None
    text: str = table[key]
    if not text.isprintable():  # In double quotes, "data\training.csv" holds a tab.
        raise ValueError(f"{key} is {text!r:.200}, which is no path. {_SYNTAX}")
    return folder / os.path.expanduser(text.strip().replace("\\", "/"))  # noqa: PTH111


def _check(table: dict[str, Any], kinds: Mapping[str, type]) -> dict[str, Any]:
    """The table, if each of its keys is known and has a value of its kind."""
    _refuse_unknown(table, kinds, "setting")
    for key, value in table.items():
        if (
            type(value) is not kinds[key]
            or (type(value) is int and value < 1)
            or (isinstance(value, str) and not value.strip())
            or (isinstance(value, list) and not all(isinstance(x, str) for x in value))
        ):
            raise ValueError(f"{key} must be {_KINDS[kinds[key]]}, but is {value!r:.100}.")
    return table


def _refuse_unknown(table: Mapping[str, Any], known: Mapping[str, Any], what: str) -> None:
    """A line belongs to the heading above it, so a known key may be in the wrong place."""
    places: dict[str, Mapping[str, Any]] = {
        "above the first [heading]": _SETTINGS,
        "under [policy]": attrs.fields_dict(Policy),
        "under [approval]": _OF_APPROVAL,
        "under [data.NAME]": _OF_DATA,
    }
    for key in table:
        for place, keys in places.items():
            if key not in known and key in keys:
                raise ValueError(f"{key} belongs {place}.")
    toml_files.refuse_unknown(table, known, what)


@contextlib.contextmanager
def _within(heading: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"In [{heading:.100}]: {error}") from error
