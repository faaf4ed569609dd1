"""Parquet files, which DuckDB reads."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .._database import Workspace
from .._limits import check_expansion
from ._fields import Fields

_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL.*|BOOLEAN")
_EXACT = re.compile(r"U?(TINY|SMALL)INT|U?INTEGER|BIGINT|FLOAT|DOUBLE")


class Parquet(Fields):
    """`header` has the columns' names, and `types` DuckDB's."""

    def __init__(self, path: Path, space: Workspace) -> None:
        super().__init__(path)
        size, self._space = path.stat().st_size, space
        self._pattern = re.sub(r"[*?\[]", r"[\g<0>]", str(path.resolve()))  # it takes a glob
        self._table = "read_parquet(?, hive_partitioning = false)"
        columns = space.sql(f"DESCRIBE FROM {self._table}", self._pattern).fetchall()
        self.header, self.types = [c[0] for c in columns], [c[1] for c in columns]
        sizes = "SELECT sum(num_values), sum(total_uncompressed_size) FROM parquet_metadata(?)"
        values, unpacked = space.one(sizes, self._pattern)
        check_expansion(str(path), size, max(values or 0, unpacked or 0))

    def is_numeric(self, column: int) -> bool:
        """Also for a list of numbers."""
        return bool(_NUMBER.fullmatch(re.sub(r"\[\d*\]$", "", self.types[column])))

    def tables(self, used: Sequence[int], words: Sequence[int] = ()) -> Iterator[pd.DataFrame]:
        """The columns `used`, as numbers if they are, and `words` as text. Rows count from 1."""
        picks = []
        for column in (*used, *words):
            name, kind = f"#{column + 1}", self.types[column]
            if column in words or not self.is_numeric(column):
                name = f"coalesce({name}::VARCHAR, '')"
            elif kind.endswith("]"):
                name = f"list_transform({name}::DOUBLE[], lambda v: coalesce(v, 'nan'))"
            elif not _EXACT.fullmatch(kind):
                name += "::DOUBLE"
            picks.append(f'{name} AS "{column}"')
        query, self.number = f"SELECT {', '.join(picks)} FROM {self._table}", 0
        wide = any(self.types[column].endswith("]") for column in used)
        for table in self._space.frames(
            query, self._pattern, rows=0 if wide else (1 << 20) // len(picks)
        ):
            table.columns = [*used, *words]
            table.index = pd.RangeIndex(self.number + 1, self.number + 1 + len(table))
            self.number += len(table)
            nullable = [c for c, kind in table.dtypes.items() if hasattr(kind, "numpy_dtype")]
            yield table.astype(dict.fromkeys(nullable, np.float64)) if nullable else table
