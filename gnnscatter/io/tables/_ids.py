"""Numbering ids in ascending order, and giving each edge the numbers of its ends, in SQL."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._database import Workspace
from .._disk import Column

# A whole number that a signed or an unsigned 64-bit integer can hold, or NULL. 1.0 is one, but
# 1.000 may be a thousand, and so stays text.
_WHOLE = (
    r"CASE WHEN regexp_full_match({0}, '[+-]?\d{{1,30}}(\.0?0?|\.00000*)?') THEN "
    r"CASE WHEN try_cast({0} AS HUGEINT) BETWEEN -9223372036854775808 AND 18446744073709551615 "
    r"THEN try_cast({0} AS HUGEINT) END END"
)


def key_type(space: Workspace, names: str) -> str:
    """How to compare the distinct texts `id` of a table: as numbers, if that merges none."""
    whole = _WHOLE.format("id")
    count, numbers, largest = space.one(
        f"SELECT count(*), count(DISTINCT {whole}), max({whole}) FROM {names}"
    )
    return "VARCHAR" if numbers < count else "BIGINT" if (largest or 0) < 2**63 else "HUGEINT"


def are_padded(space: Workspace, names: str) -> bool:
    """Whether an `id` of this table is spelled as 007 or +7, which its number would not keep."""
    return bool(space.one(rf"SELECT 1 FROM {names} WHERE regexp_matches(id, '^(0\d|\+)') LIMIT 1"))


def key(column: str, kind: str) -> str:
    """The SQL for a column of text as a key of that type."""
    return column if kind == "VARCHAR" else f"try_cast({_WHOLE.format(column)} AS {kind})"


def number(space: Workspace, table: str, rows: str) -> int:
    """Make `table` of the `rows`, with the rank `n` of each `key`. Returns their count."""
    # A sort spills to disk at any size, and rowid then follows it.
    space.sql(f"CREATE TABLE {table}_sorted AS FROM ({rows}) ORDER BY key")
    space.sql(f"CREATE VIEW {table} AS SELECT rowid AS n, * FROM {table}_sorted")
    return space.one(f"SELECT count(*) FROM {table}")[0]


def numbered_ends(space: Workspace, ends: list[str], tables: list[str], skip: int) -> Iterator[Any]:
    """Frames of `src` and `dst` in the file's order, with -1 for an id that has no number."""
    space.sql(
        f"CREATE TABLE halfway AS SELECT e.rowid AS place, coalesce(n, -1) AS number, dst "
        f"FROM edges e LEFT JOIN {tables[0]} ON {ends[0]} = key WHERE e.rowid >= {skip}"
    )
    yield from space.frames(
        f"SELECT number AS src, coalesce(n, -1) AS dst FROM halfway "
        f"LEFT JOIN {tables[1]} ON {ends[1]} = key ORDER BY place"
    )
    space.sql("DROP TABLE halfway")


def stored_ids(space: Workspace, table: str, kind: str, spelled: bool) -> tuple[Column, str | None]:
    """The ids in the order of their numbers. Those beyond int64 are UTF-8, and have a kind."""
    if kind == "BIGINT" and not spelled:
        ids = Column(space.folder, np.int64)
        for frame in space.frames(f"SELECT key FROM {table}_sorted"):
            ids.append(frame["key"].to_numpy())
        return ids, None
    text = "id" if spelled else "key::VARCHAR"
    ids = Column(space.folder, f"S{space.one(f'SELECT max(strlen({text})) FROM {table}')[0] or 1}")
    for frame in space.frames(f"SELECT {text} AS text FROM {table}_sorted", rows=1 << 16):
        ids.append(np.array([each.encode() for each in frame["text"]], ids.dtype))
    return ids, "integer" if kind == "HUGEINT" and not spelled else "text"


def is_header(space: Workspace, where: str, has_nodes: bool) -> bool:
    """Whether the first row of `edges`, which holds names, is a header and no edge."""
    first, *others = space.sql("SELECT src, dst FROM edges LIMIT 2").fetchall()
    if has_nodes:
        return not space.one("SELECT count(*) FROM nodes WHERE id IN (?, ?)", *first)[0]
    later = "SELECT count(*) FROM edges WHERE rowid > 0 AND"
    if space.one(f"{later} (src IN ($1, $2) OR dst IN ($1, $2))", *first)[0]:
        return False
    if any(re.fullmatch(r"[+-]?[\d.]+", name) for name in first):
        return False
    if (
        others
        and not space.one(f"{later} ({key('src', 'HUGEINT')} + {key('dst', 'HUGEINT')}) IS NULL")[0]
    ):
        return True
    names = [*first, *(others[0] if others else ())]
    counted = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    if others and (counted or (len(set(map(len, names))) == 1 and len(names[0]) >= 8)):
        return False
    raise ValueError(
        f"{where}: it is ambiguous whether the first row, {first[0]!r} and {first[1]!r}, is a "
        'header or an edge; put "source,target" above an edge, or name a header\'s columns in '
        "columns or --columns"
    )


def column_of(space: Workspace, query: str) -> NDArray:
    return next(iter(space.sql(query).fetchnumpy().values()))
