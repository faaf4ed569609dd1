"""Tables with a row per node, in CSV or Parquet. Rows stay in the file's order here."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._database import Workspace
from ._columns import MAX_TITLES, checked_line, header_names, plain_name, separator_of_names
from ._fields import ENCODING_FIX, Fields, clipped, float_dtype
from ._labels import MISSING, Labels, read_labels
from ._node_columns import NodeColumns
from ._parquet import Parquet
from ._text import Text, is_blank, open_text

_SPLITS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2}
_SPLITS |= dict.fromkeys((*MISSING, "none"), -1)
_ROW_NUMBERS = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # pandas' index
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[\d.,]*+(?<=[\d.])([eE][+-]?\d+)?")
_DOTTED = re.compile(r"(?![1-9]\d{0,2}(\.\d{3})+$)\d+(\.\d+){2,}")  # a date or an address
_FEWEST_NUMBERED = 20
_TRUTH = {"true": "1", "false": "0"}
_MASK = re.compile("(train|training|val|valid|validation|dev|test)mask")
_IN_MASK = {"1": True, "1.0": True, "true": True, "yes": True}
_IN_MASK |= dict.fromkeys(("0", "0.0", "false", "no", ""), False)
_MASKS = ("train mask", "val mask", "test mask")  # as roles


class NodeBlock(NamedTuple):
    """Some consecutive rows. `numbers` has the codes of "label" and "split", and "owner"."""

    ids: pd.Series
    x: NDArray | None  # float64
    numbers: dict[str, NDArray]


class NodeTable:
    """`feature_names` and the labels' codes are complete once all blocks have been read."""

    def __init__(
        self, path: Path, columns: NodeColumns, space: Workspace, encoding: str, decimal: str | None
    ) -> None:
        self.path, self._columns, self._space, self._encoding = path, columns, space, encoding
        self._decimal = decimal
        self._id = "id" if columns.id is None else columns.id.strip() or "Unnamed: 0"
        self.feature_names: list[str] = []
        self._labels: dict[str, int] = {}
        self._label_lines: list[int] = []  # where each first stands
        self._file, self._separator = Fields(path), ","

    def blocks(self) -> Iterator[NodeBlock]:
        rows = self._parquet() if self.path.suffix.lower() == ".parquet" else self._text()
        for count, (file, table, roles, features) in enumerate(rows):
            self._file, numbers = file, {}
            if not count and self._columns.features is None:
                found = [c for c, name in features.items() if _numbers_rows(table[c], name, c)]
                self._leave_out([features.pop(c) for c in found], "only number the rows")
            if "label" in roles:
                numbers["label"] = self._label_codes(file, table[roles["label"]])
            if not roles.keys().isdisjoint(_MASKS):
                numbers["split"] = _split_by_masks(file, table, roles)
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
            yield NodeBlock(
                ids, self._features(file, table, features) if features else None, numbers
            )

    def labels(self, codes: NDArray) -> Labels:
        """`y`, in which -1 or NaN is no label, and the classes' names unless they are numbers."""
        texts = pd.Series(list(self._labels), self._label_lines, object)
        if self._separator in (";", "\t") and self._columns.classes is None:
            assert isinstance(self._file, Text)
            self._file.check_points(texts.to_frame(), [0], [0] * (self._separator == ";"), [0])
        y, names = read_labels(self._file, texts, self._columns, self._separator != ",")
        return y[codes], names

    def _label_codes(self, file: Fields, fields: pd.Series) -> NDArray:
        codes, names = pd.factorize(texts := fields.astype(str).str.strip())
        for name, line in zip(names, texts.drop_duplicates().index, strict=True):
            if "\ufffd" in name:
                raise file.error(f"a label must be readable, but is {name!r}; {ENCODING_FIX}", line)
            if name not in self._labels:
                self._labels[name] = len(self._labels)
                self._label_lines.append(line)
        return np.array([self._labels[name] for name in names], np.int64)[codes]

    def _text(self) -> Iterator[tuple[Fields, pd.DataFrame, dict[str, int], dict[int, str]]]:
        wanted = plain_name(self._id)
        with open_text(self.path, True, self._encoding, self._decimal) as text:
            first: tuple[list[str], int] | None = None
            for line in itertools.islice(itertools.filterfalse(is_blank, text.lines()), MAX_TITLES):
                header = header_names(line := checked_line(text, line).rstrip("\n").lstrip("# "))
                header = [name or f"Unnamed: {c}" for c, name in enumerate(header)]
                first = first or (header, text.number)
                if wanted in map(plain_name, header):
                    break
            else:
                header, text.number = first or ([], 1)  # for the error
            roles, features = self._roles(text, header)
            words = [column for role, column in roles.items() if role != "owner"]
            used = [*features, *(column for role, column in roles.items() if role == "owner")]
            self._separator = separator = separator_of_names(line)
            tables = text.tables(separator, len(header), used, words, complete=True)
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

    def _leave_out(self, names: list[str], cause: str = "hold no plain numbers") -> None:
        if names:
            warnings.warn(
                f"{self.path}: the columns {names} {cause}, and are not read; to read one, write "
                "it like 1234.5 and name it in --feature-columns",
                stacklevel=1,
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

        features = [find(name, "features", True)[0] for name in self._columns.features or ()]
        roles = {"id": find(self._id, "id", True)[0]}
        for role in "label", "split", "owner":
            name = getattr(self._columns, role)
            if name or role != "owner":
                for column in find(name or role, role, bool(name)):
                    if name or column not in features:
                        roles[role] = column
        if len(set(roles.values())) < len(roles):
            raise file.error(f"each of {list(roles)} needs a column of its own")
        masks = _masks(plain, [*features, *roles.values()])
        if self._columns.features is None:
            others = (c for c in range(len(header)) if c not in (*roles.values(), *masks))
            features = [c for c in others if not _ROW_NUMBERS.fullmatch(header[c])]
        if self._columns.split == "":
            roles.pop("split", None)
        if masks and self._columns.split is None:
            if "split" in roles or len(set(masks.values())) < len(masks):
                found = [header[c] for c in (roles.get("split"), *masks) if c is not None]
                raise file.error(
                    f"a node table must have one split, but has {found}; remove the others, or "
                    "name a column of train, val and test in --split-column"
                )
            roles |= {role: column for column, role in masks.items()}
        if clash := [header[column] for column in features if column in roles.values()]:
            raise file.error(f"{clash[0]!r} cannot be a feature as well; leave it out")
        return roles, {column: header[column] for column in features}

    def _features(self, file: Fields, table: pd.DataFrame, features: dict[int, str]) -> NDArray:
        self.feature_names, columns = list(features.values()), table[list(features)]
        if all(kind.kind in "iufb" for kind in columns.dtypes):
            x = columns.to_numpy(np.float64)
            if (abs(x) <= np.finfo(float_dtype()).max).all():
                return x
        parts: list[Any] = []
        fix = "fill it in as a plain number, or name the columns that are features"
        for column, name in features.items():
            fields = table[column]
            if fields.dtype == object and any(isinstance(value, np.ndarray) for value in fields):
                lengths = fields.map(lambda value: np.size(value) * isinstance(value, np.ndarray))
                file.require(
                    lengths,
                    lengths == lengths.max(),
                    f"{name} must have {lengths.max()} numbers",
                    fix,
                )
                flat = pd.Series(np.concatenate(fields.to_numpy()), fields.index.repeat(lengths))
                parts.append(file.doubles(flat, name, fix).reshape(len(fields), -1))
                continue
            if fields.dtype.kind not in "iufb":
                fields = fields.astype(str).str.strip()
                fields = fields.str.lower().map(_TRUTH).fillna(fields)
            parts.append(file.doubles(fields, name, fix))
        for column, name in features.items():
            file.check_no_thousands_points(table[column], name)
        return np.column_stack(parts)


def _masks(names: list[str], taken: list[int]) -> dict[int, str]:
    """The roles of train_mask, and beside it of columns such as test_mask."""
    masks = {
        column: _MASKS[_SPLITS[match[1]]]
        for column, match in enumerate(map(_MASK.fullmatch, names))
        if match and column not in taken
    }
    return masks if _MASKS[0] in masks.values() else {}


def _split_by_masks(file: Fields, table: pd.DataFrame, roles: dict[str, int]) -> NDArray:
    split = np.full(len(table), -1, np.int8)
    for code, role in enumerate(_MASKS):
        if role in roles:
            fields = table[roles[role]]
            marks = fields.astype(str).str.strip().str.lower().map(_IN_MASK)
            fix = "correct it, or if it is a feature, name it in --feature-columns"
            file.require(fields, marks.notna(), f"the {role} must be 0, 1, true or false", fix)
            chosen, rule = marks.to_numpy(bool), f"the {role} must be 0 for a node of another mask"
            file.require(fields, ~chosen | (split < 0), rule, "put each node in one split")
            split[chosen] = code
    return split


def _has_numbers(fields: pd.Series) -> bool:
    """Whether it is meant for numbers: those outnumber the words."""
    if fields.dtype.kind in "iufb":
        return True
    text = fields.astype(str).str.strip().str.lower().replace(_TRUTH)
    given = text[~text.isin(MISSING)]
    count = sum(bool(_NUMBER.fullmatch(each) and not _DOTTED.fullmatch(each)) for each in given)
    return 2 * count >= max(len(given), 1)


def _numbers_rows(fields: pd.Series, name: str, column: int) -> bool:
    """Whether it counts from 0 or 1, or is an index that pandas or R has saved and named."""
    if not str(fields.iloc[0]).isdecimal():
        return False
    values = pd.to_numeric(fields, errors="coerce").to_numpy(np.float64)
    if (np.floor(values) != values).any():
        return False
    if name in ("index", "level_0"):
        return len(np.unique(values)) == len(values)
    steps = np.diff(values)
    if name in ("X", "...1") and not column:
        return bool((steps > 0).all())
    return bool(len(values) >= _FEWEST_NUMBERED and values[0] <= 1 and (steps == 1).all())
