"""Tables of numbers in text files. pandas parses them in blocks, and each row keeps its line."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from .._data import check_memory

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMMENTS = ("#", "%", "//")
BLANKS = r"\s+"
INT64 = 2**63 - 1
MAX_LINE = 2**28
_BLOCK = 2**22
# A spreadsheet's failed cell, such as #N/A or #DIV/0!, begins no comment.
_HASH = r"#(?!N/A|[A-Z/0]+[!?])"
_COMMENT = re.compile(rf'^"?({_HASH}|%|//).*|\s({_HASH}|%\s|//)[^"]*$')
_GROUPED = r"[+-]?[1-9]\d{0,2},\d{3}"
_COUNT = re.compile("[0-9]{1,40}")


def is_blank(line: str) -> bool:
    """Spreadsheets write an empty row as its separators."""
    return not line.strip(' \t\n\xa0\x1a,;|"')


def uncommented(line: str) -> str:
    return _COMMENT.sub("", line.lstrip(" ")).rstrip()


def clipped(value: object) -> str:
    text = str(value).strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")


class Text:
    """An open file, read first by lines and then by blocks. `number` is the last line read."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self.path, self.number = path, 0
        self._stream, self._unread, self._kept = stream, "", 0
        self._decimal_comma = False

    def where(self, line: int | None = None) -> str:
        return f"{self.path}, line {max(self.number, 1) if line is None else line}"

    def error(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self.where(line)}: {cause}")

    def lines(self) -> Iterator[str]:
        while line := self._read(0):
            yield line

    def unread(self, line: str) -> None:
        self._unread, self.number = line, self.number - 1

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The rest of the file, as whole lines and the number of the first."""
        while block := self._read(_BLOCK):
            yield self.number - block.count("\n") + 1, block

    def tables(self, separator: str, width: int, used: Sequence[int]) -> Iterator[pd.DataFrame]:
        """The rest of the file as rows, indexed by line, without comments and empty rows.

        The `used` columns hold numbers, or else the fields' text for `integers` and `reals`.
        """
        for first, block in self.blocks():
            table = None
            if not any(mark in block for mark in COMMENTS):
                with contextlib.suppress(ValueError):
                    table = self._parse(block, separator, width, range(first, self.number + 1))
            if table is None or any(table[column].dtype.kind not in "if" for column in used):
                end = "" if separator == BLANKS else separator + " "
                lines = enumerate(map(uncommented, block.split("\n")), first)
                rows = {
                    number: line.rstrip(end) + "\n"
                    for number, line in lines
                    if not is_blank(line) or (width == 1 and line == '""')  # a lone empty field
                }
                table = self._parse("".join(rows.values()), separator, width, list(rows), str)
            self._kept += 8 * len(table) * len(used)
            check_memory(self.where(), "the rows up to here", self._kept)
            if len(table):
                yield table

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
        numeric = fields.dtype.kind in "if"
        text = fields if numeric else fields.str.replace("\N{MINUS SIGN}", "-")
        if not numeric and (commas := text.str.contains(",")).any():
            rule = f"{what} must have one kind of decimal mark, and no thousands separator"
            plainly = "write all numbers like 1234.5"
            self.require(fields, ~fields.str.contains(".", regex=False), rule, plainly)
            self._decimal_comma |= not text[commas].str.strip().str.fullmatch(_GROUPED).all()
            rule = f"{what} must show whether its comma marks decimals or thousands"
            self.require(fields, ~commas | self._decimal_comma, rule, plainly)
            text = text.str.replace(",", ".")
        with np.errstate(over="ignore"):
            values = pd.to_numeric(text, errors="coerce").to_numpy().astype(float_dtype())
        rule = f"{what} must be a finite {values.dtype} number"
        self.require(fields, np.isfinite(values), rule, fix)
        return values

    def require(self, fields: pd.Series, good: Any, rule: str, fix: str) -> None:
        if not good.all():
            place = int(np.argmin(good))
            value = fields.iloc[place]
            found = clipped(value) if str(value).strip() else "missing"
            raise self.error(f"{rule}, but is {found}; {fix}", fields.index[place])

    def _read(self, size: int) -> str:
        start = self._unread + self._stream.read(size)
        end = "" if self._unread and not size else self._stream.readline(MAX_LINE)
        text, self._unread = start + end, ""
        if "\0" in text:
            raise self.error(
                "a graph in this format must be UTF-8 text, but this is binary or UTF-16; save it "
                'as "CSV UTF-8", and end the name of a compressed file in .gz, .bz2 or .xz',
                self.number + 1 + text.count("\n", 0, text.index("\0")),
            )
        if text and not text.endswith("\n"):
            text += "\n"
        self.number += text.count("\n")
        if len(end) == MAX_LINE:
            raise self.error(f"the limit for a line is {MAX_LINE:,} characters; this is longer")
        return text

    def _parse(
        self,
        block: str,
        separator: str,
        width: int,
        lines: Sequence[int],
        dtype: type | None = None,
    ) -> pd.DataFrame:
        # pandas checks the length of every row but the first, so the first is ours.
        model = (" " if separator == BLANKS else separator).join("0" * width) + "\n"
        try:
            table = pd.read_csv(
                io.BytesIO((model + block).encode()),
                sep=separator,
                header=None,
                dtype=dtype,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            ).iloc[1:]
        except pd.errors.ParserError as error:
            if long := re.search(r"in line (\d+), saw (\d+)", str(error)):
                raise self.error(
                    f"the file's first lines call for {width} fields, but this row has {long[2]}; "
                    "give all rows the same columns",
                    lines[int(long[1]) - 2],
                ) from None
            table = None
        if table is None or len(table) != len(lines):
            odd = (
                n for n, line in zip(lines, block.split("\n"), strict=False) if line.count('"') % 2
            )
            cause = "a quoted field must end on its line, but this one does not; close the quote"
            raise self.error(cause, next(odd, lines[0]))
        return table.set_axis(lines)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[Text]:
    opener = OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as stream:
        text = Text(path, stream)
        try:
            yield text
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(
                f"{path}: the file is damaged or cut short somewhere after line {text.number} "
                f"({error}); copy it again, and check that its ending names its compression"
            ) from None


def float_dtype() -> type:
    return np.float64 if torch.get_default_dtype() is torch.float64 else np.float32


def joined(blocks: Sequence[NDArray], dtype: type = np.int64) -> NDArray:
    return np.concatenate(blocks) if blocks else np.empty(0, dtype)


def joined_edges(blocks: Sequence[Sequence[NDArray]]) -> NDArray[np.int64]:
    return np.concatenate([np.empty((2, 0), np.int64), *blocks], axis=1)


def read_counts(text: Text, names: Sequence[str], required: int) -> list[int]:
    """The first line that is no comment, which must hold `required` or more of these counts."""
    line = next(filter(None, map(uncommented, text.lines())), "")
    counts = line.split()
    if not required <= len(counts) <= len(names) or not all(map(_COUNT.fullmatch, counts)):
        wanted = " ".join([*names[:required], *(f"[{name}]" for name in names[required:])])
        raise text.error(
            f'the size line must be the whole numbers "{wanted}", but is {clipped(line)}; correct '
            "it, or end the name of an edge list in .txt"
        )
    return [int(count) for count in counts]
