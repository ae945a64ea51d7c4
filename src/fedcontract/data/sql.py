"""Clients in a SQLite file, in the format of TensorFlow Federated."""

from __future__ import annotations

import collections
import contextlib
import functools
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedcontract.data.client_data import BuiltInClientData, ClientData
from fedcontract.data.files import PathLike
from fedcontract.types.source import explain, type_error

_SCHEMA = """
CREATE TABLE examples (
  split_name TEXT NOT NULL, client_id TEXT NOT NULL, serialized_example_proto BLOB NOT NULL);
CREATE TABLE client_metadata (
  client_id TEXT NOT NULL, split_name TEXT NOT NULL, num_examples INTEGER NOT NULL);
CREATE INDEX examples_by_client ON examples (client_id, split_name);
"""
_SAVED_SPLIT = "default_split"
_IN_SPLIT = "(:split IS NULL OR split_name = :split)"
# Along a run of one client's rows, a row's id and its rank among that client's rise together.
_RUNS = f"""
SELECT client_id, min(position), max(position) FROM (
  SELECT client_id, rowid AS position,
    rowid - row_number() OVER (PARTITION BY client_id ORDER BY rowid) AS run
  FROM examples WHERE {_IN_SPLIT})
GROUP BY client_id, run ORDER BY 2
"""
# CROSS JOIN fixes the order of the loops, and NOT INDEXED leaves only the search by row id.
_SELECT = (
    "SELECT serialized_example_proto FROM (VALUES ",
    ") CROSS JOIN examples NOT INDEXED WHERE examples.rowid BETWEEN column1 AND column2"
    " AND hex(client_id) = '",
    "'",
)


class SqlClientData(BuiltInClientData):
    """The clients of one split of a SQLite file, or of all. Elements are serialized Examples.

    The file is never changed. One pass finds where each client's rows are, so it needs no index.
    """

    def __init__(self, database_filepath: PathLike, split_name: str | None = None) -> None:
        self._path, self._split = Path(database_filepath).expanduser().resolve(), split_name
        if not self._path.is_file():
            raise FileNotFoundError(explain(f"There is no file {self._path}."))
        self._query("SELECT split_name, client_id, serialized_example_proto FROM examples LIMIT 0")
        rows = self._query(f"SELECT DISTINCT client_id FROM client_metadata WHERE {_IN_SPLIT}")
        if not rows:
            splits = self._query("SELECT DISTINCT split_name FROM client_metadata ORDER BY 1")
            problem = f"{self._path} has no clients in the split {split_name!r}."
            raise ValueError(explain(problem, f"Its splits are {[name for (name,) in splits]}."))
        super().__init__(sorted(str(client) for (client,) in rows))

    def _query(self, query: str) -> list[Any]:
        try:
            with reading(self._path) as database:
                return database.execute(query, {"split": self._split}).fetchall()
        except sqlite3.DatabaseError as error:
            problem = f"{self._path} cannot be read as a database of clients: {error}."
            raise ValueError(explain(problem, "Restore it, or fetch it again.")) from error

    @functools.cached_property
    def _locations(self) -> tuple[list[str], list[int]]:
        """For each client, its runs as SQL pairs of first and last row id, and its row count."""
        runs, counts = collections.defaultdict(list), collections.Counter[str]()
        for client, first, last in self._query(_RUNS):
            runs[str(client)].append(f"({first},{last})")
            counts[str(client)] += last - first + 1
        listed = f"SELECT client_id FROM client_metadata WHERE num_examples > 0 AND {_IN_SPLIT}"
        for (client,) in self._query(listed):
            if not counts[str(client)]:
                problem = f"{self._path} lists examples for the client {client!r}, but holds none."
                raise ValueError(explain(problem, "Restore it, or fetch it again."))
        ids = self.client_ids
        return [",".join(runs[x] or ["(1,0)"]) for x in ids], [counts[x] for x in ids]

    @functools.cached_property
    def _location_tensors(self) -> tuple[Any, Any, Any]:
        import tensorflow as tf

        runs, counts = self._locations
        ids = [_hexadecimal(client) for client in self.client_ids]
        with tf.init_scope():
            return tf.constant(runs), tf.constant(ids), tf.constant(counts, tf.int64)

    def _open(self, client_id: str) -> Any:
        (runs, counts), position = self._locations, self._positions[client_id]
        return self._rows(runs[position], _hexadecimal(client_id), counts[position])

    def _open_in_graph(self, client_id: Any) -> Any:
        position = self._lookup.position(client_id)
        return self._rows(*(column[position] for column in self._location_tensors))

    def _rows(self, runs: Any, hexadecimal_id: Any, count: Any) -> Any:
        """One client's rows. Checking the id and the count catches a file that was replaced."""
        import tensorflow as tf

        query = tf.strings.join([_SELECT[0], runs, _SELECT[1], hexadecimal_id, _SELECT[2]])
        rows = tf.data.experimental.SqlDataset("sqlite", str(self._path), query, tf.string)
        return rows.apply(tf.data.experimental.assert_cardinality(count))


def _hexadecimal(client_id: str) -> str:
    """An id in hexadecimal, which cannot inject SQL. TensorFlow's reader binds no parameters."""
    return client_id.encode().hex().upper()


def reading(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """A connection that can neither create the file nor change it."""
    return contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True))


def load_and_parse_sql_client_data(
    database_filepath: PathLike, element_spec: Mapping[str, Any], split_name: str | None = None
) -> ClientData:
    """The clients of a SQLite file, whose elements are `OrderedDict`s with the given specs."""
    from fedcontract.data import examples

    examples.check_storable(element_spec)
    parse = functools.partial(examples.parse, specs=dict(element_spec))
    return SqlClientData(database_filepath, split_name).preprocess(parse)


def save_to_sql_client_data(
    client_ids: Iterable[str],
    dataset_fn: Callable[[str], Any],
    database_filepath: PathLike,
    allow_overwrite: bool = False,
) -> None:
    """Write each client's dataset, whose elements are flat dicts of tensors, to a SQLite file.

    The file appears only once it is whole.
    """
    path, ids = Path(database_filepath).expanduser(), list(client_ids)
    if path.exists() and not allow_overwrite:
        raise FileExistsError(
            explain(f"{path} exists.", "Pass allow_overwrite=True to replace it.")
        )
    clients = ClientData.from_clients_and_tf_fn(ids, dataset_fn)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, path.name)
        with contextlib.closing(sqlite3.connect(partial)) as database, database:
            database.executescript(_SCHEMA)
            _insert(clients, database)
        partial.replace(path)


def _insert(clients: ClientData, database: sqlite3.Connection) -> None:
    from fedcontract.data import examples

    specs = None
    for client in clients.client_ids:
        dataset = clients.create_tf_dataset_for_client(client)
        examples.check_storable(dataset.element_spec)
        specs = specs or dict(dataset.element_spec)
        if dict(dataset.element_spec) != specs:
            raise type_error(
                f"The client {client!r} has the elements {dataset.element_spec}, "
                f"but {clients.client_ids[0]!r} has {specs}."
            )
        rows = (
            (_SAVED_SPLIT, str(client), examples.serialize(element, specs))
            for element in dataset.as_numpy_iterator()
        )
        count = database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows).rowcount
        metadata = str(client), _SAVED_SPLIT, count
        database.execute("INSERT INTO client_metadata VALUES (?, ?, ?)", metadata)
