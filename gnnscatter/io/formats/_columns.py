"""Telling from an edge list's first lines where its rows begin and what their columns mean."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple

from ._fields import Fields, clipped
from ._text import BLANKS, COMMENTS, Text, is_blank, is_comment_among_names, uncommented

Columns = Sequence[int | str]

_SEPARATORS = ("\t", ";", ",", "|")
MAX_TITLES = 100
_MAX_COMMENTS = 100_000
_MAX_ROW = 100_000  # below the csv module's limit for a field
_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*+|[.,]\d++)([eE][+-]?\d+)?")
# Names are compared in lower case, with letters and digits only.
_END = "(node|vertex)?({})(node|vertex)?(id|idx|index)?"
_SOURCE = re.compile(_END.format("source|src|from|origin|sender"))
_TARGET = re.compile(_END.format("target|tgt|destination|dest|dst|to|receiver"))
_WEIGHT = re.compile("w|wt|(edge)?weight.*|gewicht|poids|peso")
# By convention the weight, where the file has no other column that could be it.
_AMOUNT = re.compile(
    "val(ue)?|amount|cost|dist(ance)?|length|capacity|rating|score|sign|count|strength"
    "|freq(uency)?|similarity|c|d"
)
_OTHER = re.compile(
    "|unnamed.*|(e|edge|link|row|rel|relation)?(id|key|index|idx|no|nr|type|label|class)"
    "|rel(ation)?|ts|.*date|(date|unix)?time(stamp|set)?|unixts|indexlevel[0-9]+"
    "|.*(timestamp|datetime|year|month|category|label|class|type)|t|when|epoch|snapshot|timestep"
    "|day|weekday|week|hour|period|season|kind|group|split|layer|colou?r"
    "|(created|updated|joined|added|modified|published|since|start|end|begin|until)(at|on|time|day|ts)?"
)
_LABEL = re.compile("(node)?(label|class|category|community|cluster|group|department)s?")
_UNKNOWN = re.compile("#?n/?a|nan|null|[+-]?inf", re.IGNORECASE)
COLUMNS_FIX = (
    "name the source, target and weight by header or by position from 0, as in "
    "columns=(0, 1, 2) or --columns 0,1,2"
)


class Layout(NamedTuple):
    separator: str
    width: int
    used: tuple[int, ...]  # source, target and, if there is one, weight
    named: bool  # whether there is a header
    guessed: bool  # whether only its position, or a mere letter, makes the weight one
    by_kind: bool  # whether only the kinds of the first row's values tell the ends


class Head(NamedTuple):
    """What stands above the first row, which is still unread."""

    comments: dict[int, str]
    titles: dict[int, str]
    row: str


def _rows_above(
    text: Text, comments: dict[int, str], cut: Callable[[str], str]
) -> Iterator[tuple[str, str]]:
    """Each line that is neither empty nor a comment, and what `cut` leaves of it."""
    for line in text.lines():
        if text.number > _MAX_COMMENTS:
            raise text.error(f"the limit is {_MAX_COMMENTS:,} lines above the first edge")
        if not is_blank(row := cut(line)):
            yield line, checked_line(text, row)
        elif not is_blank(line):
            comments[text.number] = line.strip()[:_MAX_ROW]


def read_head_of_names(text: Text, columns: Columns | None) -> Head:
    """For ids that may be any text. A title then looks like a row, so it needs a header below."""

    def cut(line: str) -> str:
        separator = separator_of_names(line[:_MAX_ROW])
        marked = separator == BLANKS and line.lstrip().startswith(COMMENTS)
        return "" if marked or is_comment_among_names(line, separator) else line.strip(" \n")

    comments: dict[int, str] = {}
    titles: dict[int, str] = {}
    rows, widest = _rows_above(text, comments, cut), 0
    for _, row in islice(rows, MAX_TITLES):
        titles[text.number], width = row, len(header_names(row))
        if _is_header(row, columns) and width > widest:  # among words, "from,to" may be an edge
            line, row = next(rows, ("", ""))
            text.unread(line)
            return Head(comments, titles, row)
        widest = max(widest, width)
    if not titles:
        return read_head(text, columns) if not comments else Head(comments, {}, "")
    first = min(titles)
    text.unread("".join(titles.get(n, "") + "\n" for n in range(first, text.number + 1)))
    return Head({n: comment for n, comment in comments.items() if n < first}, {}, titles[first])


def read_head(text: Text, columns: Columns | None) -> Head:
    comments: dict[int, str] = {}
    titles: dict[int, str] = {}
    named = False
    for line, row in _rows_above(text, comments, uncommented):
        fields = _split(row, _separator(row))
        ids = list(filter(None, fields))[:2]
        if columns and isinstance(columns[0], int) and columns[0] < len(fields):
            ids = [fields[columns[0]]]
        if named or (all(map(_NUMBER.fullmatch, ids)) and not _is_numbering(row)):
            text.unread(line)
            return Head(comments, titles, row)
        titles[text.number], named = row, _is_header(row, columns)
        if len(titles) > MAX_TITLES:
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
    used, *doubts = used_by_name(
        text, names, fields, columns, max(head.titles, default=line) if names else line, konect
    )
    if fields == words and (len(used) == width or konect):
        separator = BLANKS  # no field may be empty, so tabs and spaces can be mixed
    return Layout(separator, width, used, bool(names), *doubts)


def layout_of_names(text: Text, head: Head, columns: Columns | None, konect: bool) -> Layout:
    """`find_layout` for ids that may be any text."""
    title, line = head.titles[max(head.titles)] if head.titles else None, text.number + 1
    separator = separator_of_names(
        head.row if title is None or separator_of_names(title) not in head.row else title
    )
    fields = _split(head.row, separator)
    names = _header(text, head, fields, columns)
    if (
        not names
        and len(fields) > 2
        and not any(map(_NUMBER.fullmatch, fields))
        and _ends_in_numbers(text, separator)
    ):
        names, fields = fields, _split(text.peek(), separator)
    width = len(names or fields)
    if len(fields) > width:
        raise text.error(f"the header names {width} columns, but this row has {len(fields)}", line)
    if width < 2:
        raise text.error(
            f"an edge needs a source and a target, but the row is {clipped(head.row)}", line
        )
    used, *doubts = used_by_name(text, names, fields, columns, line, konect)
    return Layout(separator, width, used, bool(names), *doubts)


def _ends_in_numbers(text: Text, separator: str) -> bool:
    """Whether the row after the next does. The next is then a header, and is consumed."""
    first = next(text.lines())
    if any(map(_NUMBER.fullmatch, _split(text.peek(), separator)[2:])):
        return True
    text.unread(first)
    return False


def used_by_name(
    file: Fields,
    names: list[str],
    fields: list[str],
    columns: Columns | None,
    line: int,
    konect: bool = False,
) -> tuple[tuple[int, ...], bool, bool]:
    """The columns of the source, the target and any weight; and `Layout`'s two doubts."""
    width, plain = len(names or fields), list(map(plain_name, names))
    used: Sequence[int] | None
    if columns is not None:
        return tuple(_position(file, column, names, width) for column in columns), False, False
    if names == ["", "0", "1", "2"]:  # pandas' index, and three columns without names
        return (1, 2, 3), True, False
    by_kind = False
    if names:
        if by_kind := (used := _by_name(plain, fields, by_kind=False)) is None:
            used = _by_name(plain, fields, by_kind=True)
    else:
        used = range(min(width, 3)) if width <= 3 or (konect and width == 4) else None
    shown = clipped(", ".join(names or fields))
    if used is None:
        raise file.error(
            f"it is ambiguous which of the {width} columns {shown} make an edge; {COLUMNS_FIX}",
            line,
        )
    if names and _is_label_table(plain[used[0]], plain[used[1]]):
        raise file.error(
            f"an edge list must have two columns of nodes, but {shown} looks like a table of "
            f"labels; pass it as node_data or --node-data, or {COLUMNS_FIX}",
            line,
        )
    if len(used) == 2 and (unread := [names[c] for c in _further_numbers(plain, fields, used)]):
        warnings.warn(
            f"no weight is read from {file.path}, since nothing names one of {unread} as that; to "
            f"read one, or to say that there is none, {COLUMNS_FIX}",
            stacklevel=1,
        )
    return tuple(used), not names or any(plain[c] in ("c", "d") for c in used[2:]), by_kind


def _is_label_table(first: str, second: str) -> bool:
    numbered = re.fullmatch("(node|vertex|new)?(id|idx|index)", first) and second in ("target", "y")
    return bool(numbered or (_LABEL.fullmatch(second) and not _LABEL.fullmatch(first)))


def checked_line(text: Text, line: str) -> str:
    if len(line) > _MAX_ROW:
        raise text.error(
            f"the limit for a row is {_MAX_ROW:,} characters, but this has {len(line):,}"
        )
    return line


def _header(text: Text, head: Head, fields: list[str], columns: Columns | None) -> list[str]:
    """The columns' names, if any. Lines that could be broken edges are not passed over."""
    if not head.titles:  # SNAP and numpy.savetxt put the header into a comment
        names = (
            header_names(head.comments[max(head.comments)].lstrip("#%/ ")) if head.comments else []
        )
        known = _names_ends(names, columns) or _is_pair(names[:2])
        return names if known and len(names) == len(fields) else []
    last = max(head.titles)
    names = header_names(head.titles[last])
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
            f"may be row numbers; begin the line with # if it is a title, or {COLUMNS_FIX}",
            last,
        )
    return names if len(names) == len(fields) else []


def _by_name(names: list[str], fields: list[str], by_kind: bool) -> list[int] | None:
    sources, targets, weights = (
        [place for place, name in enumerate(names) if pattern.fullmatch(name)]
        for pattern in (_SOURCE, _TARGET, _WEIGHT)
    )
    if len(sources) == len(targets) == 1:
        ends = sources + targets
    else:
        plain = [place for place, name in enumerate(names) if name and place not in weights]
        ends = [0, 1] if len(names) == 2 else plain[:2]
        if len(ends) < 2 or sources not in ([], ends[:1]) or targets not in ([], ends[1:]):
            return None
        if len(plain) > 2 and not _ends_come_first(names, fields, plain, by_kind):
            return None
    weights = [place for place in weights if place not in ends]
    if not weights and len(further := _further_numbers(names, fields, ends)) == 1:
        weights = [place for place in further if _AMOUNT.fullmatch(names[place])]
    return ends + weights if len(weights) <= 1 else None


def _further_numbers(names: list[str], fields: list[str], ends: Sequence[int]) -> list[int]:
    """The columns that somebody could mean as the weight."""
    return [
        place
        for place, (name, field) in enumerate(zip_longest(names, fields, fillvalue=""))
        if place not in ends
        and not _OTHER.fullmatch(name)
        and (_AMOUNT.fullmatch(name) or _NUMBER.fullmatch(field) or _UNKNOWN.fullmatch(field))
    ]


def _ends_come_first(names: list[str], fields: list[str], places: list[int], by_kind: bool) -> bool:
    """Whether no two of these columns but the first could be the source and the target."""
    unknown = [p for p in places if not (_OTHER.fullmatch(names[p]) or _AMOUNT.fullmatch(names[p]))]
    if unknown[:2] != places[:2]:
        return False
    if len(unknown) == 2 or _is_pair([names[place] for place in places[:2]]):
        return True
    if [place for place in unknown if names[place].endswith("id")] == places[:2]:
        return True
    numeric = [place < len(fields) and bool(_NUMBER.fullmatch(fields[place])) for place in unknown]
    return by_kind and len(unknown) == 3 and numeric[0] == numeric[1] != numeric[2]


def _is_pair(names: Sequence[str]) -> bool:
    """Such as u and v, or node1 and node2."""
    if len(names) != 2 or not all(name[:1].isalpha() for name in names):
        return False
    first, second = names
    return first[:-1] == second[:-1] and ord(first[-1]) + 1 == ord(second[-1])


def _is_header(line: str, columns: Columns | None) -> bool:
    return _is_numbering(line) or _names_ends(header_names(line), columns)


def _is_numbering(line: str) -> bool:
    """pandas heads an index and columns without names like this: ",0,1"."""
    return bool(re.fullmatch(r"([,;])0\1[1](\1[0-9]+)*", line))


def _position(text: Fields, column: int | str, names: list[str], width: int) -> int:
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
        "nodes, pass relabel=True or --relabel, or begin the line with # if it is no edge",
        line,
    )


def _names_ends(names: list[str], columns: Columns | None) -> bool:
    if wanted := {column for column in columns or () if isinstance(column, str)}:
        return wanted <= set(names)
    return all(any(end.fullmatch(plain_name(name)) for name in names) for end in (_SOURCE, _TARGET))


def plain_name(name: str) -> str:
    """Without a type, such as LDBC's and Neo4j's ":LONG"."""
    return re.sub(
        r"[\W_]", "", re.sub(r"(?i):(long|int|float|double|string|date\w*)$", "", name).lower()
    )[:100]


def header_names(line: str) -> list[str]:
    return _split(line, separator_of_names(line))


def separator_of_names(line: str) -> str:
    outside = re.sub('"[^"]*"', "", line)
    return next((mark for mark in _SEPARATORS if mark in outside), BLANKS)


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
