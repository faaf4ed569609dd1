"""Tables with a row per node, in CSV or Parquet. Rows stay in the file's order here."""

from __future__ import annotations

import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._database import Workspace
from ._columns import MAX_TITLES, checked_line, header_names, plain_name, separator_of_names
from ._fields import Fields, clipped, float_dtype
from ._node_columns import NodeColumns
from ._parquet import Parquet
from ._text import is_blank, open_text

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_SPLITS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2}
_SPLITS |= dict.fromkeys((*_MISSING, "none"), -1)
_ROW_NUMBERS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # pandas' index
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[\d.,]*+(?<=[\d.])([eE][+-]?\d+)?")
_TRUTH = {"true": "1", "false": "0"}
_LARGEST_CLASS = 1024


class NodeBlock(NamedTuple):
    """Some consecutive rows. `numbers` has the codes of "label" and "split", and "owner"."""

    ids: pd.Series
    x: NDArray | None
    numbers: dict[str, NDArray]


class NodeTable:
    """`feature_names` and the labels' codes are complete once all blocks have been read."""

    def __init__(self, path: Path, columns: NodeColumns, space: Workspace) -> None:
        self.path, self._columns, self._space = path, columns, space
        self.feature_names: list[str] = []
        self._labels: dict[str, int] = {}

    def blocks(self) -> Iterator[NodeBlock]:
        rows = self._parquet() if self.path.suffix.lower() == ".parquet" else self._text()
        for file, table, roles, features in rows:
            numbers = {}
            if "label" in roles:
                codes, names = pd.factorize(table[roles["label"]].astype(str).str.strip())
                if any("\ufffd" in name for name in names):
                    raise file.error('labels must be UTF-8; save the file as "CSV UTF-8"')
                known = [self._labels.setdefault(name, len(self._labels)) for name in names]
                numbers["label"] = np.array(known, np.int64)[codes]
            if "split" in roles:
                fields = table[roles["split"]]
                split = fields.astype(str).str.strip().str.lower().map(_SPLITS)
                rule = "split must be train, val, test or empty"
                file.require(fields, split.notna(), rule, "correct it, or rename the column")
                numbers["split"] = split.to_numpy(np.int8)
            if "owner" in roles:
                numbers["owner"] = file.integers(
                    table[roles["owner"]], "the owner", 0, 2**16, "correct it"
                )
            ids = file.names(table[roles["id"]], "the id")
            if ids.iloc[-1].lower().rstrip(":") in ("total", "totals", "grand total"):
                doubt = f"{ids.iloc[-1]!r} is read as a node; remove it if it is a row of sums"
                warnings.warn(f"{file.where(ids.index[-1])}: {doubt}", stacklevel=1)
            yield NodeBlock(
                ids, self._features(file, table, features) if features else None, numbers
            )

    def labels(self, codes: NDArray) -> tuple[NDArray, tuple[str, ...] | None]:
        """`y`, in which -1 or NaN is no label, and the classes' names unless they are numbers."""
        texts = pd.Series(list(self._labels), dtype=object)
        given = ~texts.str.lower().isin(_MISSING).to_numpy(bool)
        values = pd.to_numeric(texts.where(given), errors="coerce").to_numpy(np.float64)
        known = values[given]
        if not np.isfinite(known).all() or texts[given].str.match(r"0\d").any():
            names, classes = np.unique(texts[given].to_numpy(), return_inverse=True)
            self._check_spelling(names)
        elif (known != np.floor(known)).any():
            return values.astype(float_dtype())[codes], None
        elif known.min(initial=0) >= 0 and known.max(initial=0) < max(
            _LARGEST_CLASS, 2 * len(known)
        ):
            return np.where(given, values, -1).astype(np.int64)[codes], None
        else:
            if -1 in known and 0 in known:
                doubt = "-1 is taken as a class like any other; leave a missing label empty"
                warnings.warn(f"{self.path}: {doubt}", stacklevel=1)
            exact = [
                int(t) if t.isdecimal() else int(v)
                for t, v in zip(texts[given], known, strict=True)
            ]
            names, classes = np.unique(np.array(exact, object), return_inverse=True)
        y = np.full(len(texts), -1)
        y[given] = classes
        return y[codes], tuple(map(str, names))

    def _check_spelling(self, names: NDArray) -> None:
        seen: dict[str, str] = {}
        for name in names:
            other = seen.setdefault(
                unicodedata.normalize("NFKC", name).casefold().rstrip("."), name
            )
            if other != name:
                doubt = f"the labels {other!a} and {name!a} are two classes; spell one class alike"
                warnings.warn(f"{self.path}: {doubt}", stacklevel=1)
                return

    def _text(self) -> Iterator[tuple[Fields, pd.DataFrame, dict[str, int], dict[int, str]]]:
        wanted = plain_name(self._columns.id or "id")
        with open_text(self.path, limited=True) as text:
            first: list[str] = []
            for line in itertools.islice(itertools.filterfalse(is_blank, text.lines()), MAX_TITLES):
                header = header_names(line := checked_line(text, line).rstrip("\n").lstrip("# "))
                first = first or header
                if wanted in map(plain_name, header):
                    break
            else:
                header = first  # for the error
            roles, features = self._roles(text, header)
            words = [column for role, column in roles.items() if role != "owner"]
            used = [*features, *(column for role, column in roles.items() if role == "owner")]
            tables = text.tables(separator_of_names(line), len(header), used, words)
            for count, table in enumerate(tables):
                if not count and self._columns.features is None:
                    unused = [c for c in features if not _has_numbers(table[c])]
                    self._leave_out([features.pop(column) for column in unused])
                    used[:] = [column for column in used if column not in unused]
                yield text, table, roles, features

    def _parquet(self) -> Iterator[tuple[Fields, pd.DataFrame, dict[str, int], dict[int, str]]]:
        file = Parquet(self.path, self._space)
        roles, features = self._roles(file, file.header)
        if self._columns.features is None:
            self._leave_out([features.pop(c) for c in list(features) if not file.is_numeric(c)])
        for table in file.tables(list(features), list(roles.values())):
            yield file, table, roles, features

    def _leave_out(self, names: list[str]) -> None:
        if names:
            warnings.warn(
                f"{self.path}: the columns {names} hold no numbers, and are not read", stacklevel=1
            )

    def _roles(self, file: Fields, header: list[str]) -> tuple[dict[str, int], dict[int, str]]:
        """The column of each role that has one, and the name of each feature's column."""
        plain = list(map(plain_name, header))

        def find(name: str, what: str, needed: bool) -> list[int]:
            found = [c for c, each in enumerate(header) if each == name]
            found = found or [c for c, each in enumerate(plain) if each == plain_name(name)]
            if len(found) > 1 or (needed and not found):
                raise file.error(
                    f"a node table must have one column named {name!r}, but has {len(found)} among "
                    f"{clipped(', '.join(header))}; name it in gs.io.NodeColumns({what}=...) or "
                    f"--{what.rstrip('s')}-column{'s' * what.endswith('s')}"
                )
            return found

        roles: dict[str, int] = {}
        for role in "id", "label", "split", "owner":
            name = getattr(self._columns, role)
            if name or role != "owner":
                for column in find(name or role, role, bool(name) or role == "id"):
                    roles[role] = column
        if len(set(roles.values())) < len(roles):
            raise file.error(f"each of {list(roles)} needs a column of its own")
        if (named := self._columns.features) is not None:
            features = [find(name, "features", True)[0] for name in named]
        else:
            others = (c for c in range(len(header)) if c not in roles.values())
            features = [c for c in others if not _ROW_NUMBERS.fullmatch(header[c])]
        if clash := [header[column] for column in features if column in roles.values()]:
            raise file.error(f"{clash[0]!r} cannot be a feature as well; leave it out")
        return roles, {column: header[column] for column in features}

    def _features(self, file: Fields, table: pd.DataFrame, features: dict[int, str]) -> NDArray:
        self.feature_names, columns = list(features.values()), table[list(features)]
        if all(kind.kind in "iufb" for kind in columns.dtypes):
            with np.errstate(over="ignore"):
                if np.isfinite(x := columns.to_numpy(float_dtype())).all():
                    return x
        parts: list[Any] = []
        for column, name in features.items():
            fields, fix = table[column], "fill it in, or name the columns that are features"
            if fields.dtype == object and any(isinstance(value, np.ndarray) for value in fields):
                lengths = fields.map(lambda value: np.size(value) * isinstance(value, np.ndarray))
                file.require(
                    lengths,
                    lengths == lengths.max(),
                    f"{name} must have {lengths.max()} numbers",
                    fix,
                )
                flat = pd.Series(np.concatenate(fields.to_numpy()), fields.index.repeat(lengths))
                parts.append(file.reals(flat, name, fix).reshape(len(fields), -1))
                continue
            if fields.dtype.kind not in "iufb":
                fields = fields.astype(str).str.strip().str.lower().replace(_TRUTH)
            parts.append(file.reals(fields, name, fix))
        for column, name in features.items():
            file.check_no_thousands_points(table[column], name)
        return np.column_stack(parts)


def _has_numbers(fields: pd.Series) -> bool:
    """Whether it is meant for numbers: those outnumber the words."""
    if fields.dtype.kind in "iufb":
        return True
    text = fields.astype(str).str.strip().str.lower().replace(_TRUTH)
    given = text[~text.isin(_MISSING)]
    return 2 * sum(bool(_NUMBER.fullmatch(each)) for each in given) >= max(len(given), 1)
