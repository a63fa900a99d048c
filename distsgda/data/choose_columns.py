"""Choosing which columns of a table are numbers, categories or no features, and saying so.

The choice is made from aggregates of each file's training rows, so that sites agree on it
without exchanging a row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distsgda.config.schema import DataConfig
from distsgda.data.checks import first_few
from distsgda.data.encoding import PLACEHOLDER, Column, Encoding, by_name
from distsgda.data.labels import Label, canonical, ordered
from distsgda.data.rows import Indices
from distsgda.data.source import FileContents
from distsgda.errors import InputError

MapFiles = Callable[[Callable[[FileContents], Any]], list[Any]]
"""Gives a function's value for each training file, in the same order on every process."""

MOST_CATEGORIES = 100
_FEW_VALUES = 20
_FEWEST_SEPARATED = 5
"""With fewer rows in a class, a column may separate them from the others by chance."""
_SHORTEST_COUNT, _SHORTEST_RISE = 8, 50
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|uuid|identifier)([\W_].*)?|index|idx|key|serial|no\.?|nr\.?|#"
    r"|row[\W_]?(names?|number|no|id)?|(.*[\W_])?(code|case|record|serial)[\W_]?(number|no\.?)"
    r"|unnamed: \d+(\.\d+)?)|.*[a-z](Id|ID)|X(\.\d+)?|\.\.\.1"
)
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}\b.*|\d{1,2}:\d\d(:\d\d.*)?")


class _Counts(NamedTuple):
    """What a file tells about one column. All are sums over its training rows."""

    numbers: int = 0
    total: float = 0.0
    texts: int = 0
    words: int = 0
    """Texts that are no placeholders."""
    dates: int = 0
    singles: int = 0
    """Texts that no other row of the file has."""
    varied_numbers: int = 0
    """All the numbers, if they take many values. The fields below count in the same way."""
    varied_texts: int = 0
    ids: int = 0
    rising: int = 0
    nominal: int = 0


def choose_encoding(
    data: DataConfig, map_files: MapFiles, takes_all: bool = False
) -> tuple[Encoding, dict[str, str]]:
    """The encoding of the training files, and notes on it. `takes_all` looks for no ids."""
    takes_all = takes_all or data.features is not None
    files = map_files(lambda file: _describe(file, takes_all))
    counts = _pooled([file["columns"] for file in files])
    rows = sum(file["rows"] for file in files)
    left_out = {name: why for name, each in counts.items() if (why := _no_feature(each, takes_all))}
    kept = [name for name in counts if name not in left_out]

    coded = [name for name in kept if _has_categories(counts[name])]
    frequencies: dict[str, Counter[Label]] = {name: Counter() for name in coded}
    for file in map_files(lambda file: _frequent_values(file, coded)) if coded else []:
        for name, pairs in file.items():
            frequencies[name].update(dict(pairs))

    fills, categories, rare = {}, {}, {}
    for name in kept:
        each = counts[name]
        if name not in frequencies:
            fills[name] = each.total / each.numbers
            continue
        seen = frequencies[name]
        frequent = sorted(ordered(seen), key=lambda value: -seen[value])[:MOST_CATEGORIES]
        covered = sum(seen[value] for value in frequent)
        if not covered or (10 * covered < each.numbers + each.texts and not each.nominal):
            left_out[name] = "too many values"
        elif len(frequent) == 1 and covered == rows:
            left_out[name] = "one value"
        else:
            categories[name], rare[name] = ordered(frequent), each.numbers + each.texts - covered
            # Where a mark such as `x` stands among empty cells, the empty ones mean "no".
            fills[name] = categories[name].index(frequent[0]) if len(frequent) > 1 else -1

    if not fills:
        reasons = first_few(f"{name}: {why}" for name, why in left_out.items()) or "it has none"
        raise InputError(
            f"No column of {files[0]['name']} is left as a feature ({reasons}). "
            "Check data.drop, or name columns in data.features."
        )
    encoding = Encoding(list(fills), list(fills.values()), categories)
    return encoding, _notes(encoding, counts, left_out, rare, rows)


def separation_note(
    encoding: Encoding, positive: list[Label], map_files: MapFiles
) -> dict[str, str]:
    """A note on the columns that alone separate the classes, in each file that has both."""
    files = map_files(lambda file: _separating(file, encoding, positive))
    files = [(fewest, signs) for fewest, signs in files if fewest]
    if sum(fewest for fewest, _ in files) < _FEWEST_SEPARATED:
        return {}
    agreed = np.abs(np.sum([signs for _, signs in files], axis=0)) == len(files)
    if not (names := [encoding.columns[place] for place in np.flatnonzero(agreed)]):
        return {}
    return {
        "warning": f"{first_few(names)}{' each' * (len(names) > 1)} alone separates the classes. "
        "If the label was made from it, add it to data.drop"
    }


def _separating(
    file: FileContents, encoding: Encoding, positive: list[Label]
) -> tuple[int, list[int]]:
    """The size of the smaller class, and for each column ±1 if it separates the two, else 0."""
    rows = file.rows
    is_positive = file.labels.among(positive)[rows]
    positives, negatives = rows[is_positive], rows[~is_positive]

    def sign(place: int, most: int | None) -> int:
        yes, no = file.features[positives[:most], place], file.features[negatives[:most], place]
        if encoding.columns[place] in encoding.categories:
            return int(not np.isin(yes, no).any())
        return int(yes.min() > no.max()) - int(yes.max() < no.min())

    fewest = min(len(positives), len(negatives))
    # A few rows rule out nearly every column.
    places = range(len(encoding.columns) if fewest else 0)
    return fewest, [sign(place, _FEW_VALUES) and sign(place, None) for place in places]


def _describe(file: FileContents, takes_all: bool) -> dict[str, Any]:
    assert file.cells is not None
    rows, columns = file.rows, {}
    for name, column in file.cells.items():
        # Beside a Y, X is a coordinate and not R's row names.
        is_named = bool(_ID_NAME.fullmatch(name)) and not (name == "X" and "Y" in file.cells)
        columns[name] = _count(column, rows, None if takes_all else is_named)
    return {"name": file.name, "rows": len(rows), "columns": columns}


def _count(column: Column, rows: Indices, is_named_id: bool | None) -> _Counts:
    """`is_named_id` is None where no id is looked for."""
    numbers = column.numbers[rows]
    numbers = numbers[~np.isnan(numbers)]
    counts, size = _Counts(len(numbers), float(numbers.sum())), len(numbers)
    if column.codes is not None:
        each = column.text_counts(rows)
        counts = counts._replace(
            texts=int(each.sum()),
            words=int(each.sum()) - _matching(PLACEHOLDER, column, each),
            dates=_matching(_DATE, column, each),
            singles=int(np.sum(each == 1)),
            varied_numbers=size * (len(np.unique(numbers)) > _FEW_VALUES),
            varied_texts=int(each.sum()) * bool(np.count_nonzero(each) > _FEW_VALUES),
        )
    elif size and is_named_id is not None:
        whole = column.numbers[~np.isnan(column.numbers)]
        if (np.floor(whole) == whole).all():
            steps = np.diff(whole)
            rises = len(whole) >= _SHORTEST_RISE and bool((steps > 0).all())
            # The steps between sorted amounts spread at least as widely as their mean.
            is_id = _is_id(whole, is_named_id) or (
                rises and bool(steps.std() < steps.mean() * 2 / 3)
            )
            counts = counts._replace(ids=size * is_id, rising=size * rises)
    return counts._replace(nominal=len(rows) * column.is_nominal)


def _matching(pattern: re.Pattern[str], column: Column, counts: Indices) -> int:
    return int(counts[[bool(pattern.fullmatch(text)) for text in column.texts]].sum())


def _is_id(whole: NDArray[np.float64], is_named: bool) -> bool:
    """Whether these whole numbers are nearly all distinct, and are named as ids or count up."""
    gaps = np.diff(np.sort(whole))
    repeats = int(np.sum(gaps == 0))
    if 10 * repeats > len(whole):
        return False
    if is_named or len(whole) < _SHORTEST_COUNT:
        return is_named
    # Measured amounts that lie this close together repeat about so often by chance.
    expected = len(whole) / (3 * np.median(gaps))
    return bool((gaps == 1).all() or expected >= 15 + 10 * repeats)


def _pooled(files: Iterable[Mapping[str, Any]]) -> dict[str, _Counts]:
    """The sums over the files, under the first spelling of each column's name."""
    pooled: dict[str, _Counts] = {}
    for file in files:
        known = by_name({name: name for name in pooled}, list(file))
        for name, counts in file.items():
            name = known.get(name, name)
            pairs = zip(pooled.get(name, _Counts()), counts, strict=True)
            pooled[name] = _Counts._make(old + new for old, new in pairs)
    return pooled


def _has_categories(counts: _Counts) -> bool:
    """Whether a column is text. Among numbers, a few texts are faults and not categories."""
    if counts.nominal or not counts.numbers:
        return True
    is_measured = counts.varied_numbers and not counts.varied_texts
    return 20 * counts.words > counts.numbers + counts.words and not is_measured


def _no_feature(counts: _Counts, takes_all: bool) -> str | None:
    """The reason to leave a column out, if there is one."""
    present = counts.numbers + counts.texts
    if not present:
        return "empty"
    if counts.nominal:
        return None
    if 2 * counts.ids > present:
        return "an id"
    if takes_all or not _has_categories(counts):
        return None
    if 2 * counts.dates > present:
        return "dates"
    return "free text or an id" if 2 * counts.singles > counts.texts else None


def _frequent_values(file: FileContents, names: list[str]) -> dict[str, list[tuple[Label, int]]]:
    """Each column's most frequent values. One that a single row holds stays in its file."""
    assert file.cells is not None
    rows, found = file.rows, {}
    for name, column in by_name(file.cells, names).items():
        numbers = column.numbers[rows]
        numbers, number_counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        values = [*column.texts, *numbers.tolist()]
        counts = np.concatenate([column.text_counts(rows), number_counts])
        most = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
        found[name] = [
            (values[i] if i < len(column.texts) else canonical(values[i]), int(counts[i]))
            for i in most[counts[most] > 1]
        ]
    return found


def _notes(
    encoding: Encoding,
    counts: dict[str, _Counts],
    left_out: dict[str, str],
    rare: dict[str, int],
    rows: int,
) -> dict[str, str]:
    coded = encoding.categories
    numbers = [name for name in encoding.columns if name not in coded]
    gaps = {
        name: rows - counts[name].numbers - counts[name].texts * (name in coded)
        for name, fill in zip(encoding.columns, encoding.fills, strict=True)
        if name not in coded or fill >= 0
    }
    gaps = {name: count for name, count in gaps.items() if count}
    reasons = defaultdict(list)
    for name, why in left_out.items():
        reasons[why].append(name)

    notes = {"columns": f"{len(encoding.columns):,} used"}
    if numbers:
        notes["columns"] += f"; {len(numbers):,} as numbers: {first_few(numbers)}"
    if coded:
        sizes = first_few(f"{name} ({len(values)})" for name, values in coded.items())
        notes["encoded"] = f"{len(coded):,} with a 0/1 feature for each category: {sizes}"
    if cells := first_few(f"{name} ({count:,})" for name, count in rare.items() if count):
        notes["rare"] = f"training cells whose category is too rare to get a feature: {cells}"
    if gaps:
        notes["filled"] = (
            f"{sum(gaps.values()):,} of the training cells, with the mean or the most frequent "
            f"category: {first_few(f'{name} ({count:,})' for name, count in gaps.items())}"
        )
    if reasons:
        notes["left out"] = "; ".join(f"{first_few(n)} ({why})" for why, n in reasons.items())
    if rising := [name for name in numbers if 2 * counts[name].rising > rows]:
        notes["rising"] = (
            f"{rising[0]!r} rises in every row, so it is an id or the rows are sorted by it. "
            "Add it to data.drop, or list it in data.features if it is a feature"
        )
    return notes
