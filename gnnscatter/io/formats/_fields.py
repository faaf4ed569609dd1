"""Turning a table's fields into numbers and names, with the place of the first that is wrong."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

INT64 = 2**63 - 1
MAX_ID_BYTES = 1024
_GROUPED = r"[+-]?[1-9]\d{0,2},\d{3}"
BY_POINTS = r"[+-]?[1-9]\d{0,2}\.\d{3}"
FAILED_CELL = r"#N/A|#[A-Z/0]+[!?]"  # as a spreadsheet saves one
_SPOILED = rf"[+-]?\d\.\d+[eE]\+\d+|{FAILED_CELL}"  # or what it leaves of a long number
ENCODING_FIX = (
    'save the file as "CSV UTF-8", or name its encoding in encoding= or --encoding: utf-16 for '
    'Excel\'s "Unicode text", cp1252 for its western "CSV"'
)


def decimal_fix(mark: str) -> str:
    return (
        f'pass decimal="{mark}" or --decimal {mark} if it marks decimals, and else save the file '
        "without thousands separators"
    )


def clipped(value: object) -> str:
    text = str(value).strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")


def float_dtype() -> type:
    return np.float64 if torch.get_default_dtype() is torch.float64 else np.float32


def survives_rounding(blocks: Iterable[NDArray], share: float = 0.05) -> bool:
    """Whether torch's default dtype moves no number by over this share of its column's range."""
    low, high, error = np.array(np.inf), np.array(-np.inf), np.array(0.0)
    for block in blocks:
        low, high = np.minimum(low, block.min(0)), np.maximum(high, block.max(0))
        with np.errstate(over="ignore"):
            error = np.maximum(error, abs(block - block.astype(float_dtype())).max(0))
    return bool(((error <= share * (high - low)) | (high <= low)).all())


class Fields:
    """A file whose rows come as data frames, indexed by their `unit`. `number` is the last read."""

    unit = "row"

    def __init__(self, path: Path, decimal: str | None = None) -> None:
        self.path, self.number, self.decimal = path, 0, decimal
        self._decimal_comma = decimal == ","  # or a number has shown that

    def where(self, line: int | None = None) -> str:
        return f"{self.path}, {self.unit} {max(self.number, 1) if line is None else line}"

    def error(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self.where(line)}: {cause}")

    def names(self, fields: pd.Series, what: str) -> pd.Series:
        """`fields` as ids that may be any text."""
        values = fields.to_numpy(object).tolist()  # several times quicker than pandas' methods
        values = list(map(str.strip, map(str, values) if fields.dtype.kind in "iuf" else values))
        text, everything = pd.Series(values, fields.index, object), "\n".join(values)
        if not all(values):
            self.require(fields, text != "", f"{what} must be given", "correct it")
        if "\ufffd" in everything:  # different names could have become one
            good = ~text.str.contains("\ufffd")
            self.require(fields, good, f"{what} must be readable", ENCODING_FIX)
        if "+" in everything or "#" in everything:
            rule = f"{what} must not be rounded or an error of a spreadsheet"
            self.require(fields, ~text.str.fullmatch(_SPOILED), rule, "format the column as text")
        if values and max(map(len, values)) > MAX_ID_BYTES // 4:
            short = text.str.encode("utf-8").map(len) <= MAX_ID_BYTES
            self.require(fields, short, f"{what} must have at most {MAX_ID_BYTES} bytes", "hash it")
        return text

    def integers(self, fields: pd.Series, what: str, low: int, high: int, fix: str) -> NDArray:
        """`fields` as int64, all from `low` to `high` inclusive. "7.0" and "7e0" are 7."""
        values = pd.to_numeric(fields, errors="coerce").to_numpy()
        rule = (
            f"{what} must be a whole number from {low} to {'2^63 - 1' if high == INT64 else high}"
        )
        if values.dtype.kind == "f":
            self.require(fields, np.floor(values) == values, rule, fix)
        self.require(fields, (values >= low) & (values <= high), rule, fix)
        if values.dtype.kind == "f":
            rounded = f"{what} must be less than 2^53 in a column that has decimals"
            self.require(fields, values < 2**53, rounded, "write the column with digits only")
        return values.astype(np.int64)

    def reals(self, fields: pd.Series, what: str, fix: str = "correct the line") -> NDArray:
        """`fields` as finite numbers of torch's default dtype."""
        return self.doubles(fields, what, fix).astype(float_dtype())

    def doubles(self, fields: pd.Series, what: str, fix: str) -> NDArray:
        """`reals`, before they are rounded."""
        numeric = fields.dtype.kind in "iufb"
        text = fields if numeric else fields.str.replace("\N{MINUS SIGN}", "-")
        if not numeric and (commas := text.str.contains(",")).any():
            rule = f"{what} must have one kind of decimal mark, and no thousands separator"
            plainly = "write all numbers like 1234.5"
            self.require(fields, ~fields.str.contains(".", regex=False), rule, plainly)
            self.require(fields, ~commas | (self.decimal != "."), rule, plainly)
            self._decimal_comma |= not text[commas].str.strip().str.fullmatch(_GROUPED).all()
            rule = f"{what} must show whether its comma marks decimals or thousands"
            self.require(fields, ~commas | self._decimal_comma, rule, decimal_fix(","))
            text = text.str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").to_numpy(np.float64)
        limits: Any = np.finfo(float_dtype())
        rule = f"{what} must be a finite {limits.dtype} number"
        self.require(fields, abs(values) <= limits.max, rule, fix)
        return values

    def check_no_thousands_points(self, fields: pd.Series, what: str) -> None:
        """In a file whose other numbers have shown a decimal comma."""
        if self._decimal_comma:
            grouped = fields.astype(str).str.strip().str.fullmatch(BY_POINTS)
            rule = f"{what} must have the file's decimal comma, and no thousands separator"
            self.require(fields, ~grouped, rule, "write all numbers like 1234.5")

    def require(self, fields: pd.Series, good: Any, rule: str, fix: str) -> None:
        if not good.all():
            place = int(np.argmin(good))
            value = fields.iloc[place]
            found = clipped(value) if str(value).strip() else "missing"
            raise self.error(f"{rule}, but is {found}; {fix}", fields.index[place])
