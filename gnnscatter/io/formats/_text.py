"""Tables of numbers in text files. pandas parses them in blocks, and each row keeps its line."""

from __future__ import annotations

import bz2
import contextlib
import csv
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
from numpy.typing import NDArray

from .._limits import check_expansion, check_memory
from ._fields import BY_POINTS, ENCODING_FIX, FAILED_CELL, Fields, clipped, decimal_fix

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMMENTS = ("#", "%", "//")
BLANKS = r"\s+"
MAX_LINE = 2**28
_BLOCK = 2**22
_MOST_EMPTY = 100_000  # lines above the first
_HASH = rf"(?!{FAILED_CELL})#"  # #N/A or #DIV/0! begins no comment
_COMMENT = re.compile(rf'"?({_HASH}|%|//)')
_TRAILING = re.compile(rf"\s({_HASH}|%\s|//)")
_AMONG_NAMES = re.compile(r"(?m)^ *+(#|%|//)(\s|$)")  # "#tag" is a name
_THREE_DECIMALS = re.compile(r"\.\d{3}(?!\d)")
_ROUND_THOUSANDS = re.compile(r"\.\d\d0(?!\d)")
_PADDED = re.compile(r"[0+](?<![\d.:/eE-].)\d")
_PLAIN_DECIMAL = r"[+-]?\d*\.\d+([eE][+-]?\d+)?"
_COUNT = re.compile("[0-9]{1,40}")


def is_blank(line: str) -> bool:
    """Spreadsheets write an empty row as its separators."""
    return not line.strip(' \t\n\xa0\x1a,;|"')


def uncommented(line: str) -> str:
    if _COMMENT.match(line := line.lstrip(" ")):
        return ""
    comment = _TRAILING.search(line, line.rfind('"') + 1)
    return (line[: comment.start()] if comment else line).rstrip()


def is_comment_among_names(line: str, separator: str) -> bool:
    marked = line.lstrip(" ").startswith(COMMENTS)
    return marked and bool(
        _AMONG_NAMES.match(line) or not re.search(separator.replace("|", "[|]"), line.strip())
    )


class Text(Fields):
    """An open file, read first by lines and then by blocks.

    Attributes:
        skipped: a pattern for what is cut out of each line as it is read.
    """

    unit = "line"

    def __init__(
        self, path: Path, stream: IO[str], packed: IO[bytes] | None, decimal: str | None
    ) -> None:
        """`packed` is the compressed file, if its expansion is limited."""
        super().__init__(path, decimal)
        self._stream, self._packed, self._unread, self._size = stream, packed, "", 0
        self.skipped: re.Pattern | None = None
        self._decimal_point = decimal == "."  # or a number has shown that

    def first_line(self) -> str:
        """That is not empty."""
        for line in self.lines():
            if line.strip():
                return line
            if self.number > _MOST_EMPTY:
                raise self.error(f"the limit is {_MOST_EMPTY:,} empty lines at the start")
        return ""

    def lines(self) -> Iterator[str]:
        while line := self._read(0):
            yield line

    def unread(self, lines: str) -> None:
        self._unread, self.number = lines + self._unread, self.number - lines.count("\n")

    def peek(self) -> str:
        self.unread(line := self._read(0))
        return line

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The rest of the file, as whole lines and the number of the first."""
        while block := self._read(_BLOCK):
            yield self.number - block.count("\n") + 1, block

    def tables(
        self,
        separator: str,
        width: int,
        used: Sequence[int],
        words: Sequence[int] = (),
        ids: Sequence[int] = (),
        complete: bool = False,
        spelled: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """The rest of the file as rows, indexed by line, without comments and empty rows.

        The `used` columns hold numbers, or else the fields' text for `integers` and `reals`. The
        columns `words` hold text, which may begin like a comment. `ids` are those of `used` that
        hold whole numbers. With `complete`, no row may leave out its last fields. With
        `spelled`, a number such as 007 comes as text.
        """
        as_text = dict.fromkeys(words, object) or None
        for first, block in self.blocks():
            lines = range(first, self.number + 1)
            table, marked = None, any(mark in block for mark in COMMENTS)
            padded = spelled and _PADDED.search(block)
            if not marked and not padded and len(lines) * width <= 2 * len(block):
                with contextlib.suppress(ValueError):
                    table = self._parse(block, separator, width, lines, as_text)
            if table is None or not _is_clean(table, used, words):
                rows = _rows(block, first, separator, width, bool(words), marked)
                if len(rows) * width > 8 * len(block) + (1 << 20):  # each would be filled up
                    raise self.error(
                        f"the header has {width:,} columns, but the rows have far fewer", first
                    )
                given = "".join(rows.values()), separator, width, list(rows)
                table = self._parse(*given, as_text) if words else None
                if table is None or not _is_clean(table, used, ()):
                    table = self._parse(*given, str)
            if complete:
                self._check_complete(table, block, first, separator)
            # Semicolons come from countries where a point groups thousands.
            doubted = [c for c in (used if separator == ";" else ids) if table[c].dtype.kind != "i"]
            tabbed = separator in ("\t", BLANKS) and "\t" in block
            if not self._decimal_point and (
                (doubted and _THREE_DECIMALS.search(block))
                or (tabbed and _ROUND_THOUSANDS.search(block))
                or (self.decimal == "," and "." in block)
            ):
                rows = _rows(block, first, separator, width, bool(words), marked)
                texts = self._parse("".join(rows.values()), separator, width, list(rows), str)
                self.check_points(texts, used, doubted, used if tabbed else ())
            if len(table):
                yield table

    def _check_complete(self, table: pd.DataFrame, block: str, first: int, separator: str) -> None:
        """pandas fills up a short row, so only its line tells it from one with empty cells."""
        last, width = table.iloc[:, -1], table.shape[1]
        if not len(numbers := table.index[last.isna() | (last == "")]):
            return
        lines = block.split("\n")
        for number in numbers:
            line = lines[number - first]
            count = len(line.split()) if separator == BLANKS else line.count(separator) + 1
            if '"' in line and separator != BLANKS:
                with contextlib.suppress(csv.Error):  # a field beyond csv's limit
                    count = len(next(csv.reader([line], delimiter=separator)))
            if count < width:
                raise self.error(
                    f"a row must have the header's {width} fields, but this has {count}; it may be "
                    "cut short, so complete it, with a separator for each empty cell",
                    number,
                )

    def check_points(
        self, table: pd.DataFrame, used: Sequence[int], doubted: list[int], mixed: Sequence[int]
    ) -> None:
        """1.000 may be one or a thousand, unless a number such as 0.500 or 2.5 tells.

        The columns `mixed` are doubted only with 950 beside 1.200, as no format of decimals has it.
        """
        if self._decimal_point:
            return
        grouped = {}
        for column in used:
            fields = table[column].str.strip()
            if self.decimal == ",":
                rule = "a number must have the decimal comma that you named, and no point"
                fix = "save the file without thousands separators"
                self.require(fields, ~fields.str.fullmatch(_PLAIN_DECIMAL), rule, fix)
            grouped[column] = fields.str.fullmatch(BY_POINTS)
            if (fields.str.fullmatch(_PLAIN_DECIMAL) & ~grouped[column]).any():
                self._decimal_point = True
                return
        for column in mixed:
            fields = table[column].str.strip()
            padded = (grouped[column] & fields.str.endswith("0")).any()
            if padded and fields.str.fullmatch(r"[+-]?[1-9]\d{0,2}").any():
                doubted = [*doubted, column]
        for column in doubted:
            rule = "a number must show whether its point marks decimals or thousands"
            self.require(table[column], ~grouped[column], rule, decimal_fix("."))

    def _read(self, size: int) -> str:
        if self._unread and not size:
            line, _, self._unread = self._unread.partition("\n")
            self.number += 1
            return (self.skipped.sub("", line) if self.skipped else line) + "\n"
        start = self._unread + self._stream.read(size)
        end = self._rest_of_line()
        text, self._unread = start + end, ""
        if not self._size:
            text = text.removeprefix("\N{BYTE ORDER MARK}")
        self._size += len(text)
        if self._packed is not None:
            check_expansion(self.where(), self._packed.tell(), self._size)
        if self.skipped is not None:
            text = self.skipped.sub("", text) or "\n" * bool(text)
        if "\0" in text:
            raise self.error(
                f"this format is text, but the file is binary or UTF-16; {ENCODING_FIX}; and end "
                "the name of a compressed file in .gz, .bz2 or .xz",
                self.number + 1 + text.count("\n", 0, text.index("\0")),
            )
        if text and not text.endswith("\n"):
            text += "\n"
        self.number += text.count("\n")
        if len(end) == MAX_LINE:
            raise self.error(f"the limit for a line is {MAX_LINE:,} characters; this is longer")
        return text

    def _rest_of_line(self) -> str:
        """In pieces, so that an endless one is noticed early."""
        pieces = [self._stream.readline(min(MAX_LINE, 1 << 22))]
        while (
            pieces[-1]
            and not pieces[-1].endswith("\n")
            and (size := sum(map(len, pieces))) < MAX_LINE
        ):
            if self._packed is not None:
                check_expansion(self.where(), self._packed.tell(), self._size + size)
            check_memory(self.where(), "this line", 64 * size * (size >= 1 << 22))
            pieces.append(self._stream.readline(min(MAX_LINE - size, 1 << 22)))
        return "".join(pieces)

    def _parse(
        self,
        block: str,
        separator: str,
        width: int,
        lines: Sequence[int],
        dtype: Any = None,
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


def _is_clean(table: pd.DataFrame, used: Sequence[int], words: Sequence[int]) -> bool:
    kinds = table.dtypes.to_numpy()
    numeric = all(kinds[column].kind in "if" for column in used)
    if used or not words:  # an empty row would have spoiled the numbers
        return numeric
    return not any(map(is_blank, table[words[0]].tolist()))


def _rows(
    block: str, first: int, separator: str, width: int, names: bool, marked: bool
) -> dict[int, str]:
    """By line, those that are neither empty nor comments."""
    rows, end = {}, "" if separator == BLANKS else separator + " "
    for number, line in enumerate(block.split("\n"), first):
        if not line or (marked and names and is_comment_among_names(line, separator)):
            continue
        line = uncommented(line) if marked and not names else line.lstrip(" ").rstrip()
        if not is_blank(line) or (width == 1 and line == '""'):  # a lone empty field
            rows[number] = line.rstrip(end) + "\n"
    return rows


@contextlib.contextmanager
def open_text(
    path: Path, limited: bool = False, encoding: str = "utf-8", decimal: str | None = None
) -> Iterator[Text]:
    """With `limited`, a compressed file may expand only as far as a real table does."""
    opener = OPENERS.get(path.suffix.lower())
    with (
        path.open("rb") as raw,
        io.TextIOWrapper(opener(raw) if opener else raw, encoding, "replace") as stream,
    ):
        text = Text(path, stream, raw if opener and limited else None, decimal)
        try:
            yield text
        except UnicodeError as error:
            raise ValueError(
                f"{path}: the encoding {encoding} must fit each text file, but does not fit this "
                f"({error}); save the edges and the node table alike"
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(
                f"{path}: the file is damaged or cut short somewhere after line {text.number} "
                f"({error}); copy it again, and check that its ending names its compression"
            ) from None


def joined(blocks: Sequence[NDArray], dtype: type = np.int64) -> NDArray:
    return np.concatenate(blocks) if blocks else np.empty(0, dtype)


def joined_edges(blocks: Sequence[Sequence[NDArray]]) -> NDArray[np.int64]:
    return np.concatenate([np.empty((2, 0), np.int64), *blocks], axis=1)


Convert = Callable[[Text, pd.Series], NDArray]


def whole_numbers(what: str, low: int, high: int, fix: str = "correct the line") -> Convert:
    return lambda text, fields: text.integers(fields, what, low, high, fix)


def real_numbers(text: Text, fields: pd.Series) -> NDArray:
    return text.reals(fields, f"field {fields.name + 1}")


def read_numbers(
    path: Path, convert: Convert, dtype: type, width: int | None, rows: int | None = None
) -> NDArray:
    """A file of numbers without a header. `width` and `rows` are what it must have, if known."""
    with open_text(path, limited=rows is None) as text:
        if first := next(text.lines(), ""):
            text.unread(first)
        width = width or first.rstrip(", \n").count(",") + 1
        blocks: list[NDArray] = [np.empty((0, width), dtype)]
        row_bytes, found = width * np.dtype(dtype).itemsize, 0
        check_memory(text.where(), f"{rows} rows", 2 * (rows or 0) * row_bytes)
        for table in text.tables(",", width, range(width)):
            blocks.append(np.stack([convert(text, table[c]) for c in range(width)], axis=1))
            check_memory(
                text.where(), "the rows up to here", (found := found + len(table)) * row_bytes
            )
            if rows is not None and found > rows:
                break
        if rows is not None and found != rows:
            raise text.error(
                f"the dataset's counts call for {rows:,} rows, but the file ends after "
                f"{found:,}{' or more' * (found > rows)}; copy the dataset again, and write a "
                "missing label as nan"
            )
    return np.concatenate(blocks)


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
