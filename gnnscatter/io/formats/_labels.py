"""What a node table's labels mean: classes, numbers, or no label."""

from __future__ import annotations

import re
import shlex
import unicodedata
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ._fields import Fields, float_dtype, survives_rounding
from ._node_columns import NodeColumns

MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_PLACEHOLDER = re.compile(
    r"(?i)\?+|[-\N{EN DASH}\N{EM DASH}]+|-1|unknown|unlabell?ed|missing"
    r"|#[\w/]+[!?]|#nv|#{2,}|err:\d+"  # a spreadsheet's failed cell
)
_NINES = re.compile(r"(-9|99)9*(\.9+)?")
_REGION = "[A-Z]{2}|EMEA|APAC|APJ|LATAM|ASIA|EUR"
_SEVERAL = re.compile(r"\s*[|;,]\s*")
_WITH_COMMA = r"[+\-\N{MINUS SIGN}]?[\d.]*,?\d+"
# A number as a spreadsheet shows it: grouped, in brackets, or with a currency or a percent sign.
_FORMATTED = r"[(+\-$€£¥ ]*(\d{1,3}([.,'\s]\d{3})+|\d+)([.,]\d+)?[)\-%$€£¥\s]*"
_LARGEST_CLASS = 1024
_LIST_THEM = "list the classes in NodeColumns(classes=...) or --classes"

Labels = tuple[NDArray, tuple[str, ...] | None]


def read_labels(file: Fields, texts: pd.Series, columns: NodeColumns, commas: bool) -> Labels:
    """`y` for each distinct text, and the classes' names unless they are their own numbers.

    In `y`, -1 or NaN is no label. `texts` is indexed by the line on which each first stands.
    `commas` says whether a comma may mark decimals, as it does where it separates no fields.
    """
    given = _given(texts, columns.unlabelled)
    if columns.classes is not None:
        return _listed(file, texts, given, columns.classes)
    present = given & _given(texts, None)
    if columns.unlabelled is None:
        _check_na_is_no_code(file, texts, given)
    elif texts[present].str.fullmatch(_FORMATTED).all():  # among numbers, NA is never a class
        given = present
    known = texts[given]
    values = pd.to_numeric(known.str.replace("\N{MINUS SIGN}", "-"), errors="coerce")
    if commas and values.isna().any() and _has_decimal_commas(known):
        file.reals(known, "the label")  # refuses a comma that may group thousands
        values = pd.to_numeric(known.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-"))
    numbers, y = values.to_numpy(np.float64), np.full(len(texts), -1)
    if not np.isfinite(numbers).all() or known.str.match(r"0\d").any():
        if known.str.fullmatch(_FORMATTED).all():
            fix = f"write numbers like -1234.5, one for each node, or {_LIST_THEM}"
            file.require(known, np.isfinite(numbers), "a label must be a name or a number", fix)
        if columns.unlabelled is None or len(columns.unlabelled):
            _check_no_words_among_numbers(file, known, np.isfinite(numbers), columns.unlabelled)
        if columns.unlabelled is None:
            _check_no_placeholder(file, known)
        _check_names(file, known)
        names, y[given] = np.unique(known.to_numpy(), return_inverse=True)
        return y, tuple(names)
    negative = np.unique(numbers[numbers < 0])
    lone = len(negative) == 1 and negative[0] % 1 == 0 and len(np.unique(numbers)) > 2
    if lone and columns.unlabelled is None:
        _refuse_as_unclear(file, known[numbers < 0])
    if columns.unlabelled is None:
        _check_no_nines(file, known, numbers)
    if (numbers % 1).any():
        fits = survives_rounding([numbers], 1e-3) and (numbers.astype(float_dtype()) % 1).any()
        reals: NDArray = np.full(len(texts), np.nan, float_dtype() if fits else np.float64)
        reals[given] = numbers
        return reals, None
    if not len(negative) and numbers.max(initial=0) < max(_LARGEST_CLASS, 2 * len(numbers)):
        y[given] = numbers
        return y, None
    exact = [int(t) if t.isdecimal() else int(v) for t, v in zip(known, numbers, strict=True)]
    names, y[given] = np.unique(np.array(exact, object), return_inverse=True)
    return y, tuple(map(str, names))


def _has_decimal_commas(known: pd.Series) -> bool:
    """Not if each comma could be in a list, as "1,2" beside 1 and 2. Halves are no lists."""
    if not known.str.fullmatch(_WITH_COMMA).all():
        return False
    pairs, labels = [text.split(",") for text in known if "," in text], set(known)
    lists = all({a, b} <= labels and (len(a), a) < (len(b), b) for a, b in pairs)
    return not lists or {b for _, b in pairs} == {"5"}


def _given(texts: pd.Series, unlabelled: Sequence[str] | None) -> NDArray[np.bool_]:
    if unlabelled is None:
        return ~texts.str.lower().isin(MISSING).to_numpy(bool)
    return (_places(texts, ["", *map(str, unlabelled)]) < 0).astype(bool)


def _places(texts: pd.Series, names: Sequence[str]) -> NDArray:
    """Of each text among the names, or -1. A column with gaps is often saved with "-1.0" for -1."""
    places = {name: place for place, name in enumerate(names)}
    return np.array([places.get(t, places.get(re.sub(r"\.0+$", "", t), -1)) for t in texts], int)


def _listed(file: Fields, texts: pd.Series, given: NDArray, classes: Sequence[str]) -> Labels:
    names = tuple(dict.fromkeys(map(str, classes)))
    y = _places(texts, names)
    if names:
        fix = "add it to them, or name it in NodeColumns(unlabelled=...) or --unlabelled"
        file.require(texts, (y >= 0) | ~given, "a label must be one of the listed classes", fix)
    return y, names or None


def _refuse_as_unclear(file: Fields, texts: pd.Series) -> NoReturn:
    text = texts.iloc[0]
    raise file.error(
        f"it is ambiguous whether {text!r} is a label or marks a node without one; pass "
        f"--unlabelled={shlex.quote(text)} if it marks one, with any other marks after commas, and "
        "--unlabelled= if only an empty cell does (in Python, NodeColumns(unlabelled=[...]))",
        texts.index[0],
    )


def _check_no_nines(file: Fields, known: pd.Series, numbers: NDArray) -> None:
    """Surveys and instruments write -9, -999 or 9999 for no value, far from all the others."""
    if len(values := np.unique(numbers)) > 2:
        for end, nearest, far in values[[0, 1, -1]], values[[-1, -2, 0]]:
            if _NINES.fullmatch(f"{end:.12g}") and 2 * abs(end - nearest) > abs(nearest - far):
                _refuse_as_unclear(file, known[numbers == end])


def _check_na_is_no_code(file: Fields, texts: pd.Series, given: NDArray) -> None:
    """NA is also North America, and Na is sodium."""
    others = texts[given & ~texts.str.lower().isin(("no", "ok"))]
    for spelling, like in ("NA", _REGION), ("Na", "[A-Z][a-z]"), ("na", "[a-z]{2}"):
        if (found := texts == spelling).any() and others.str.fullmatch(like).any():
            _refuse_as_unclear(file, texts[found])


def _check_no_words_among_numbers(
    file: Fields, known: pd.Series, is_number: NDArray, unlabelled: Sequence[str] | None
) -> None:
    words = known[~(is_number | known.str.fullmatch(_FORMATTED).to_numpy(bool))]
    if len(words) and len(known) - len(words) >= max(len(words), 2):
        listed = (f'"{word}"' if "," in word else word for word in words.iloc[:10])
        flag = shlex.quote(",".join([*map(str, unlabelled or ()), *listed]))
        raise file.error(
            f"most labels are numbers, but {words.iloc[0]!r} is not; pass --unlabelled={flag} if "
            "such cells mark nodes without a label (in Python, NodeColumns(unlabelled=[...])), "
            f"or else {_LIST_THEM}",
            words.index[0],
        )


def _check_no_placeholder(file: Fields, known: pd.Series) -> None:
    found = known.map(_PLACEHOLDER.fullmatch).notna().to_numpy(bool)
    if (known == "+").any():  # then "-" is its opposite
        found = found & ~known.str.fullmatch("-+").to_numpy(bool)
    if found.any():
        _refuse_as_unclear(file, known[found])


def _check_names(file: Fields, known: pd.Series) -> None:
    """Refuse two spellings of one class, and several classes in one cell."""
    seen: dict[str, str] = {}
    names = set(known)
    for line, name in known.items():
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if (other := seen.setdefault(plain, name)) != name:
            raise file.error(
                f"a class must have one spelling, but there are {other!a} and {name!a}; spell "
                f"them alike, or if they are two classes, {_LIST_THEM}",
                line,
            )
        parts = _SEVERAL.split(name)
        if len(parts) > 1 and ("|" in name or names.intersection(parts)):
            raise file.error(
                f"a node must have one label, but {name!r} looks like {len(parts)}; keep one, or "
                f"if it is one class, {_LIST_THEM}",
                line,
            )
