"""DuckDB, which joins and sorts what may not fit in memory. It never uses the network."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ._limits import usable_memory

_T = TypeVar("_T")
_MEMORY = 400 << 20
_VECTOR = 2048  # the rows that DuckDB handles at a time


class Workspace:
    """A folder for what is kept on disk, a database that spills into it, and progress bars."""

    def __init__(self, near: Path | None, progress: bool, cleanup: contextlib.ExitStack) -> None:
        self._near, self._progress, self._cleanup = near, progress, cleanup
        self._connection: Any = None

    @functools.cached_property
    def folder(self) -> Path:
        """Made at first use: in TMPDIR if that is set, else beside `near`, as /tmp may be RAM."""
        places = (
            [] if self._near is None or "TMPDIR" in os.environ else self._near.resolve().parents
        )
        parent = next((place for place in places if os.access(place, os.W_OK)), None)
        made = tempfile.TemporaryDirectory(prefix=".gnnscatter-", dir=parent)
        return Path(self._cleanup.enter_context(made))

    def sql(self, query: str, *values: Any, **tables: Any) -> Any:
        """Run it on a cursor of its own, which sees the data frames `tables`."""
        if self._connection is None:
            import duckdb

            memory = max(min(_MEMORY, usable_memory() // 3), 1 << 26)
            self._connection = duckdb.connect(
                config={
                    "memory_limit": f"{memory}B",
                    "threads": min(os.cpu_count() or 1, 2),  # each needs buffers within that
                    "temp_directory": str(self.folder / "spilled"),
                    "autoinstall_known_extensions": False,
                    "autoload_known_extensions": False,
                    "python_enable_replacements": False,
                }
            )
        cursor = self._connection.cursor()
        cursor.execute("SET enable_progress_bar = false")
        for name, table in tables.items():
            cursor.register(name, table)
        return cursor.execute(query, values)

    def insert(self, table: str, first: bool, **columns: Any) -> None:
        """Rows get their `rowid` in the order in which they come. The `first` replace the table."""
        import pandas as pd

        block = pd.DataFrame({name: np.asarray(each) for name, each in columns.items()}, copy=False)
        if first:
            kinds = {
                name: "BIGINT" if block[name].dtype.kind == "i" else "VARCHAR" for name in block
            }
            self.sql(f"CREATE OR REPLACE TABLE {table} ({', '.join(map(' '.join, kinds.items()))})")
        if len(block):
            self.sql(f"INSERT INTO {table} FROM block", block=block)

    def one(self, query: str, *values: Any) -> Any:
        """The first row of the result, or None."""
        return self.sql(query, *values).fetchone()

    def frames(self, query: str, *values: Any, rows: int = 1 << 19) -> Iterator[Any]:
        """The result, as data frames of about so many rows."""
        result = self.sql(query, *values)
        while len(frame := result.fetch_df_chunk(max(rows // _VECTOR, 1))):
            yield frame

    def counted(
        self, blocks: Iterable[_T], what: str, size: Any, total: int | None = None
    ) -> Iterator[_T]:
        """The blocks, with a progress bar that each advances by `size(block)`."""
        from tqdm import tqdm

        with tqdm(
            desc=what, total=total, unit="", unit_scale=True, disable=not self._progress
        ) as bar:
            for block in blocks:
                yield block
                bar.update(size(block))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


@contextlib.contextmanager
def workspace(
    name: object, near: Path | None = None, progress: bool = False
) -> Iterator[Workspace]:
    """DuckDB's errors become ValueErrors about the file `name`."""
    with contextlib.ExitStack() as cleanup:
        space = Workspace(near, progress, cleanup)
        try:
            yield space
        except Exception as error:
            if "duckdb" not in type(error).__module__:
                raise
            cause = str(error).splitlines()[0]
            raise ValueError(f"{name}: it cannot be read, or there is no room ({cause})") from None
        finally:
            space.close()
