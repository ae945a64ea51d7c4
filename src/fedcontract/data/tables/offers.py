"""The columns that a site offers by name, in the study's words and not in its file's own."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np

from fedcontract.data.spellings import column_named, find_name, value_key
from fedcontract.data.tables.columns import Column, conformed
from fedcontract.data.tables.sources import TableSource
from fedcontract.extras import require
from fedcontract.types.source import explain

# A column's name, and one of its values or None for the column as a whole.
Entry = tuple[str, str | None]


@attrs.frozen(eq=False)
class Offer:
    """`own` has the file's column for some of the study's names.

    Unless the offer `is_closed`, the file's other columns go by their own names.
    """

    own: Mapping[str, str] = attrs.Factory(dict)
    # The file's columns whose values have aliases, with those in their place.
    recoded: Mapping[str, Column] = attrs.Factory(dict)
    is_closed: bool = False

    @classmethod
    def of(cls, table: TableSource, pairs: Iterable[tuple[Entry, str]], *, closed: bool) -> Offer:
        """An offer from entries of the file, each with the study's `column` or `column=value`.

        A closed offer leaves out the columns that do not match one of the study's each.
        """
        links = set[tuple[str, str]]()
        values = collections.defaultdict[str, dict[str, str]](dict)
        for (name, value), agreed in pairs:
            column = column_named(name, table.chosen_names)
            if value is not None:
                agreed, equals, values[column][value] = agreed.partition("=")
                agreed = agreed if equals else ""
            links.add((agreed, column))
        agreed_uses, own_uses = (collections.Counter(x[side] for x in links) for side in (0, 1))
        own = {x: y for x, y in sorted(links) if x and agreed_uses[x] == own_uses[y] == 1}
        if not closed and (unclear := own_uses.keys() - own.values()):
            problem = f"The aliases do not match {min(unclear)!r} with one column of the study."
            raise ValueError(explain(problem, "For a value, write OWN=VALUE and AGREED=VALUE."))
        recoded = {
            column: _recoded(table, column, values[column])
            for column in own.values()
            if any(value != agreed for value, agreed in values[column].items())
        }
        return cls(own, recoded, closed)

    @classmethod
    def with_aliases(cls, table: TableSource, aliases: Mapping[str, str]) -> Offer:
        """An offer of all columns, some of whose names and values have aliases."""
        pairs = [(entry_of(own, table.chosen_names), agreed) for own, agreed in aliases.items()]
        return cls.of(table, pairs, closed=False)

    def spelled(self, name: str) -> str:
        """What the file may call a column that a contract names."""
        return self.own.get(find_name(name, self.own) or "", name)

    def column(self, name: str, columns: Sequence[str]) -> str:
        """Which of the file's columns a contract gets for a name. It can get no other."""
        if self.is_closed or find_name(name, self.own) is not None:
            return self.own[column_named(name, list(self.own))]
        return column_named(name, [x for x in columns if x not in self.own.values()])


def entry_of(name: str, columns: Sequence[str]) -> Entry:
    """A name as a column and, if it is like `sex=Male`, the value for which it stands."""
    column, equals, value = name.partition("=")
    return (column, value) if equals and find_name(name, columns) is None else (name, None)


def _recoded(table: TableSource, name: str, aliases: Mapping[str, str]) -> Column:
    """A column with aliases in place of its values. It is numbers if the aliases all are."""
    pandas, verbatim = require("pandas", "tables"), table.is_verbatim(name)
    values = conformed(table.as_written(name).values, np.dtype(object))
    if values.dtype != object:
        raise ValueError(explain(f"Column {name!r} holds fractions, which take no aliases."))
    key = str if verbatim else value_key
    agreed = {key(value): alias for value, alias in aliases.items()}
    codes, distinct = pandas.factorize(values)
    texts = [agreed.get(key(own := x.decode(errors="backslashreplace")), own) for x in distinct]
    if pandas.isna(pandas.to_numeric(list(agreed.values()), errors="coerce")).any():
        return Column(np.array([x.encode() for x in texts], object)[codes], is_verbatim=verbatim)
    numbers = pandas.to_numeric(texts, errors="coerce")
    if words := [x for x, number in zip(texts, numbers, strict=True) if x and np.isnan(number)]:
        problem = f"The aliases make numbers of the column {name!r}, but not of {words[0]!r:.60}."
        raise ValueError(explain(problem, "Give that value an alias too."))
    return Column(numbers[codes])
