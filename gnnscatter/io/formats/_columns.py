"""Telling from an edge list's first lines where its rows begin and what their columns mean."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from ._text import BLANKS, Text, clipped, is_blank, uncommented

Columns = Sequence[int | str]

_SEPARATORS = ("\t", ";", ",", "|")
_MAX_TITLES = 100
_MAX_ROW = 100_000  # below the csv module's limit for a field
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
# Names are compared in lower case, with letters and digits only.
_END = "(node|vertex)?({})(node|vertex)?(id|idx|index)?"
_SOURCE = re.compile(_END.format("source|src|from|origin|sender"))
_TARGET = re.compile(_END.format("target|tgt|destination|dest|dst|to|receiver"))
_WEIGHT = re.compile("w|(edge)?weight.*")
_AMOUNT = re.compile("value|cost|dist(ance)?|length|capacity|rating|score|sign|count|strength")
_OTHER = re.compile(
    "|unnamed.*|(e|edge|link|row|rel|relation)?(id|key|index|idx|no|nr|type|label|class)"
    "|rel(ation)?|ts|year|.*date|(date|unix)?time(stamp|set)?|unixts|(created|updated)(at)?"
)
_UNKNOWN = re.compile("#?n/?a|nan|null|[+-]?inf", re.IGNORECASE)
_FIX = (
    "name the source, target and weight by header or by position from 0, as in "
    "columns=(0, 1, 2) or --columns 0,1,2"
)


class Layout(NamedTuple):
    separator: str
    width: int
    used: tuple[int, ...]  # source, target and, if there is one, weight


class Head(NamedTuple):
    """What stands above the first row, which is still unread."""

    comments: dict[int, str]
    titles: dict[int, str]
    row: str


def read_head(text: Text, columns: Columns | None) -> Head:
    comments: dict[int, str] = {}
    titles: dict[int, str] = {}
    named = False
    for line in text.lines():
        if is_blank(row := uncommented(line)):
            if not is_blank(line):
                comments[text.number] = line.strip()
            continue
        if len(row) > _MAX_ROW:
            raise text.error(f"an edge needs a few fields, but this has {len(row):,} characters")
        fields = _split(row, _separator(row))
        ids = list(filter(None, fields))[:2]
        if columns and isinstance(columns[0], int) and columns[0] < len(fields):
            ids = [fields[columns[0]]]
        if named or (all(map(_NUMBER.fullmatch, ids)) and not _is_numbering(row)):
            text.unread(line)
            return Head(comments, titles, row)
        titles[text.number], named = row, _is_header(row, columns)
        if len(titles) > _MAX_TITLES:
            break
    if titles and not named:
        raise _no_edge(text, titles, list(titles)[:2][-1])  # the first may be a header
    if not titles and not comments:
        raise text.error("an edge list must have an edge or a header, but the file is empty")
    return Head(comments, titles, "")


def find_layout(text: Text, head: Head, columns: Columns | None, konect: bool) -> Layout:
    separator, line = _separator(head.row), text.number + 1
    fields = _split(head.row, separator)
    names = _header(text, head, fields, columns)
    words = head.row.split()
    if not names and columns is None and list(filter(None, fields)) == words:
        fields = words  # tabs that indent or align
    if names and len(fields) > len(names):
        raise text.error(
            f"the header names {len(names)} columns, but this row has {len(fields)}; name all, and "
            "use a point for decimals",
            line,
        )
    width = len(names or fields)
    if width < 2:
        raise text.error(
            f"an edge needs a source and a target, but the row is {clipped(head.row)}; separate "
            "them by a comma, a semicolon, a tab or spaces",
            line,
        )
    used: Sequence[int] | None
    if columns is not None:
        used = [_position(text, column, names, width) for column in columns]
    elif names:
        used = _by_name([_plain(name) for name in names], fields)
    else:
        used = range(min(width, 3)) if width <= 3 or (konect and width == 4) else None
    if used is None:
        shown = clipped(", ".join(names or fields))
        cause = f"it is ambiguous which of the {width} columns {shown} make an edge; {_FIX}"
        raise text.error(cause, max(head.titles, default=line) if names else line)
    if fields == words and (len(used) == width or konect):
        separator = BLANKS  # no field may be empty, so tabs and spaces can be mixed
    return Layout(separator, width, tuple(used))


def _header(text: Text, head: Head, fields: list[str], columns: Columns | None) -> list[str]:
    """The columns' names, if any. Lines that could be broken edges are not passed over."""
    if not head.titles:  # SNAP and numpy.savetxt put the header into a comment
        names = _names(head.comments[max(head.comments)].lstrip("#%/ ")) if head.comments else []
        known = _names_ends(names, columns) or _is_pair(names[:2])
        return names if known and len(names) == len(fields) else []
    last = max(head.titles)
    names = _names(head.titles[last])
    if _is_header(head.titles[last], columns):
        return names
    for line, title in reversed(head.titles.items()):
        words = list(filter(None, _split(title, _separator(head.row))))
        numeric = any(map(_NUMBER.fullmatch, words))
        if numeric if line == last else len(words) == len(fields) > 1:
            raise _no_edge(text, head.titles, line)
    words = _split(head.titles[last], _separator(head.row))
    if columns is None and len(words) == len(fields) - 1 > 1:  # as R's write.table has it
        raise text.error(
            f"this names {len(words)} columns, but the rows have {len(fields)}, of which the first "
            f"may be row numbers; begin the line with # if it is a title, or {_FIX}",
            last,
        )
    return names if len(names) == len(fields) else []


def _by_name(names: list[str], fields: list[str]) -> list[int] | None:
    sources, targets, weights, others = (
        [place for place, name in enumerate(names) if pattern.fullmatch(name)]
        for pattern in (_SOURCE, _TARGET, _WEIGHT, _OTHER)
    )
    if len(sources) == len(targets) == 1:
        ends = sources + targets
    else:
        plain = [place for place, name in enumerate(names) if name and place not in weights]
        ends = [0, 1] if len(names) == 2 else plain[:2]
        if len(ends) < 2 or sources not in ([], ends[:1]) or targets not in ([], ends[1:]):
            return None
        if len(plain) > 2 and _ends_lie_later([names[place] for place in plain]):
            return None
    weights = [place for place in weights if place not in ends] or [
        place
        for place, (name, field) in enumerate(zip_longest(names, fields, fillvalue=""))
        if place not in ends + others
        and (_AMOUNT.fullmatch(name) or _NUMBER.fullmatch(field) or _UNKNOWN.fullmatch(field))
    ]
    return ends + weights if len(weights) <= 1 else None


def _ends_lie_later(names: list[str]) -> bool:
    """Whether these names give a reason to doubt that the first two are the source and target."""
    if any(_OTHER.fullmatch(name) or _AMOUNT.fullmatch(name) for name in names[:2]):
        return True
    return not _is_pair(names[:2]) and any(map(_is_pair, pairwise(names)))


def _is_pair(names: Sequence[str]) -> bool:
    """Such as u and v, or node1 and node2."""
    if len(names) != 2 or not all(name[:1].isalpha() for name in names):
        return False
    first, second = names
    return first[:-1] == second[:-1] and ord(first[-1]) + 1 == ord(second[-1])


def _is_header(line: str, columns: Columns | None) -> bool:
    return _is_numbering(line) or _names_ends(_names(line), columns)


def _is_numbering(line: str) -> bool:
    """pandas heads an index and columns without names like this: ",0,1"."""
    return bool(re.fullmatch(r"([,;])0\1[1](\1[0-9]+)*", line))


def _position(text: Text, column: int | str, names: list[str], width: int) -> int:
    if isinstance(column, str) and names.count(column) == 1:
        return names.index(column)
    if isinstance(column, int) and column < width:
        return column
    known = f"the columns {names}" if names else f"{width} columns and no header"
    cause = f"each of columns must name one column, but {column!r} does not: the file has {known}"
    raise text.error(cause, text.number + 1)


def _no_edge(text: Text, titles: dict[int, str], line: int) -> ValueError:
    return text.error(
        f"node ids must be whole numbers, but the row is {clipped(titles[line])}; number the "
        "nodes, or begin the line with # if it is no edge",
        line,
    )


def _names_ends(names: list[str], columns: Columns | None) -> bool:
    if wanted := {column for column in columns or () if isinstance(column, str)}:
        return wanted <= set(names)
    return all(any(end.fullmatch(_plain(name)) for name in names) for end in (_SOURCE, _TARGET))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _names(line: str) -> list[str]:
    return _split(line, next((mark for mark in _SEPARATORS if mark in line), BLANKS))


def _separator(row: str) -> str:
    """The one that gives the most numbers, so that a decimal comma doesn't pass for one."""
    marks = [*(mark for mark in _SEPARATORS if mark in row), BLANKS]
    return max(marks, key=lambda mark: sum(bool(_NUMBER.fullmatch(f)) for f in _split(row, mark)))


def _split(line: str, separator: str) -> list[str]:
    """The fields, without empty ones at the end."""
    if separator == BLANKS:
        line, separator = " ".join(line.split()), " "
    row = next(csv.reader([line[:_MAX_ROW]], delimiter=separator, skipinitialspace=True), [])
    fields = [field.strip() for field in row]
    while fields and not fields[-1]:
        fields.pop()
    return fields
