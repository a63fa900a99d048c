"""Building a `Source` from files or a named set: matched columns, normalised rows, coded labels.

One file and one file a worker take the same path: each figure is combined from aggregates of
the files, in the order of the workers.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from distsgda.config import Config
from distsgda.config.schema import DataConfig, listed
from distsgda.data.checks import first_few, first_unusable, quote, require_features
from distsgda.data.choose_columns import choose_encoding, separation_note
from distsgda.data.encoding import Encoding, by_name
from distsgda.data.facts import DataFacts
from distsgda.data.holding_out import require_validation_rows
from distsgda.data.labels import (
    MOST_CLASSES,
    Label,
    canonical,
    choose_positive,
    mismatch_error,
    needs_two_classes,
    ordered,
    too_many_error,
)
from distsgda.data.normalization import (
    ColumnSizes,
    MapTables,
    Scaling,
    SquareNorms,
    choose_normalization,
    needs_clipping,
    with_norms,
)
from distsgda.data.rows import (
    Matrix,
    Table,
    chain,
    digest,
    is_sparse,
    longest_row,
    stays_sparse,
    table_of,
)
from distsgda.data.source import (
    COMMON,
    NO_HEADER,
    FileContents,
    GivenPartition,
    Source,
    TestRows,
    TrainingRows,
    describe,
)
from distsgda.errors import InputError

Files = dict[int, FileContents]
"""By worker, or under COMMON."""
Gather = Callable[[Any], list[Any]]
"""Gives every rank's value, from this rank's."""

_MOST_SHARED_LABELS = 100


def source_from_files(
    config: Config,
    name: str,
    train: Files,
    test: Files,
    validation: Files,
    gather: Gather | None = None,
) -> Source:
    """The source that these files make. `gather` is given if other processes hold files too."""

    def per_file(measure: Callable[[FileContents], Any]) -> tuple[list[Any], list[Any]]:
        return _per_file(train, measure, gather), _per_file(test, measure, gather)

    def map_features(files: Files) -> MapTables:
        return lambda measure: _per_file(files, lambda file: measure(_features(file)), gather)

    if gather:
        _check_shareable(config, [*train.values(), *test.values()])
    known, unseen = per_file(_column_summary)
    _check_same_kind(known + unseen)
    encoding, notes = None, dict[str, str]()
    if known[0]["columns"] is None:
        columns = _shared_columns(known + unseen)
    else:
        encoding, notes = choose_encoding(config.data, lambda f: _per_file(train, f, gather))
        if "rising" in notes:
            raise InputError(f"In {name}, the column {notes['rising']}.")
        columns = _ColumnLayout(len(encoding.features), None, encoding)
        remarks = dict.fromkeys(remark for file in known for remark in file["remarks"])
        notes = ({"file": first_few(remarks)} if remarks else {}) | notes
        _check_test_columns(encoding, train, [test, validation])
    spellings = [value for file in known for value in file["labels"]]
    train, test, validation = columns.arrange([train, test, validation], spellings, config.dtype)
    decimal = known[0]["decimal"]
    known, unseen = per_file(_summarise)
    aside = _per_file(validation, _summarise, gather) if validation else []
    require_validation_rows(config.data, sum(file["rows"] for file in aside))
    count = sum(file["rows"] for file in known)
    example = next(iter(train.values()))

    scaling = _unfitted_scaling(config, example, known + unseen)
    scaling, norms = _fitted(config, scaling, example, count, map_features(train))
    facts = DataFacts(columns.width, scaling.sparse)
    preprocessing = scaling.to_json() | {"features": None, "base": columns.index_base}
    positive, classes = None, None
    if config.data.form == "images":
        facts = replace(facts, image_shape=example.image_shape)
    else:
        facts = with_norms(facts, norms, scaling.norms(map_features(test)))
        if classes := _many_classes(config, name, known, unseen, aside):
            facts = replace(facts, classes=len(classes))
            preprocessing["classes"] = classes
        else:
            positive, negative, rate = _two_classes(config, name, known, unseen, aside)
            facts = replace(facts, positive_rate=rate, positive_label=1.0)
            preprocessing |= {"positive": positive, "negative": negative}
    if encoding:
        if positive:
            notes |= separation_note(encoding, positive, lambda f: _per_file(train, f, gather))
        stored = stored_encoding(encoding, config.data, decimal)
        preprocessing |= {"features": encoding.features, "encoding": stored, "notes": notes}

    def labels(file: FileContents) -> Matrix:
        if positive:
            return file.labels.among(positive)[file.rows].astype(config.dtype)
        values = file.labels.values
        if classes:
            places = {value: place for place, value in enumerate(classes)}
            values = [places.get(value, -1) for value in values]
        return np.array(values, np.int64)[file.labels.codes[file.rows]]

    def table(file: FileContents) -> Table:
        features, own_labels = _features(file), labels(file)
        return Table(features.count, lambda rows: (scaling(features.take(rows)), own_labels[rows]))

    training = TrainingRows(
        chain([table(file) for file in train.values()]),
        np.concatenate([file.rows for file in train.values()]),
        np.concatenate([labels(file) for file in train.values()]),
        _owners(config, train, [file["rows"] for file in known]),
        _clusters(train),
    )
    return Source(
        facts,
        digest([], *(file["digest"] for file in known + unseen + aside), len(known)),
        describe(name, count, facts) + _remarks(config, positive),
        training,
        _test_rows(config, test, table, [file["rows"] for file in unseen]),
        preprocessing,
        private=COMMON not in train,
        slots=max(file["longest"] for file in known + unseen),
        validation=_test_rows(config, validation, table, [file["rows"] for file in aside]),
    )


def stored_encoding(encoding: Encoding, data: DataConfig, decimal: str | None) -> dict[str, Any]:
    """What `preprocessing` keeps, so that new rows are read and encoded as the run's were."""
    missing = [canonical(value) for value in listed(data.missing)]
    return asdict(encoding) | {"decimal": decimal, "missing": missing}


@dataclass(frozen=True)
class _ColumnLayout:
    """The features that all files share."""

    width: int
    index_base: int | None = None
    """What LIBSVM files call the first feature. They do not say, so all must be seen to tell."""
    encoding: Encoding | None = None

    def arrange(self, parts: list[Files], spellings: list[Label], dtype: str) -> list[Files]:
        """The files with their features in this layout, and their labels spelled alike."""
        done: dict[int, FileContents] = {}

        def arranged(file: FileContents) -> FileContents:
            # The parts that were split from one file share its content.
            if id(file.features) not in done:
                labels = file.labels.respelled(spellings)
                done[id(file.features)] = replace(self._with_features(file, dtype), labels=labels)
            return replace(done[id(file.features)], subset=file.subset)

        return [{key: arranged(file) for key, file in files.items()} for files in parts]

    def _with_features(self, file: FileContents, dtype: str) -> FileContents:
        features, encoding = file.features, self.encoding
        if self.index_base is not None:
            entries = (features.data, features.indices - self.index_base, features.indptr)
            features = type(features)(entries, shape=(features.shape[0], self.width))
        if encoding is None or file.cells is None:
            return replace(file, features=features)
        features = encoding.coded(file.cells, len(features), file.name)
        if cell := first_unusable(features, dtype):
            raise InputError(
                f"{file.name}, data row {cell[0] + 1}: the column {encoding.columns[cell[1]]!r} "
                f"is too large for {dtype}. Mend the cell, or list its value in data.missing."
            )
        file.cells.clear()  # They take as much memory as the features.
        return replace(
            file, features=features, columns=encoding.features, cells=None, encoding=encoding
        )


def _features(file: FileContents) -> Table:
    rows = table_of(file.features).only(file.rows)
    return rows.map(file.encoding.expanded) if file.encoding else rows


def _width(file: FileContents) -> int:
    return len(file.encoding.features) if file.encoding else int(file.features.shape[1])


def _clusters(files: Files) -> Matrix | None:
    codes = [file.groups.codes[file.rows] for file in files.values() if file.groups]
    return np.concatenate(codes) if len(codes) == len(files) else None


def _check_shareable(config: Config, files: list[FileContents]) -> None:
    """Refuse labels with many values, such as names, before processes exchange them."""
    is_binary = config.data.positive is None and needs_two_classes(config)
    for file in files:
        if len(file.labels.values) > (2 if is_binary else _MOST_SHARED_LABELS):
            raise too_many_error(file.labels.values, file.name)


def _summarise(file: FileContents) -> dict[str, Any]:
    rows, labels = file.rows, file.labels
    counts = np.bincount(labels.codes[rows], minlength=len(labels.values)).tolist()
    content = [file.features, labels.codes, rows, *([file.sites.codes] if file.sites else [])]
    entries = int(file.features.size) * len(rows) // len(labels.codes)
    return {
        "rows": len(rows),
        "entries": _width(file) * len(rows) if file.encoding else entries,
        "longest": _width(file) if file.encoding else longest_row(file.features),
        "labels": [pair for pair in zip(labels.values, counts, strict=True) if pair[1]],
        "digest": digest(content, labels.values, file.columns),
    }


def _unfitted_scaling(
    config: Config, example: FileContents, files: list[dict[str, Any]]
) -> Scaling:
    data, width = config.data, _width(example)
    if data.form == "images" and not example.white:
        raise InputError(
            f"This problem needs images, and {example.name} has none. Use data=digits, data=mnist, "
            "or an npz file with uint8 features of the shape [rows, height, width]."
        )
    cells = width * sum(file["rows"] for file in files)
    sparse = stays_sparse(data.sparse, cells, sum(file["entries"] for file in files))
    sparse = sparse and data.form == "rows"
    if not isinstance(example.features, np.ndarray):
        require_features(config, width, 0 if sparse else cells)

    if data.form == "images":
        grey = (example.white or 0) / 2
        return Scaling(width, config.dtype, False, data.normalize or "none", grey, grey)
    is_table = isinstance(example.features, np.ndarray) and not example.white
    normalize = data.normalize or ("standard" if is_table else "l2")
    return Scaling(width, config.dtype, sparse, normalize, scale=example.white)


def _fitted(
    config: Config, scaling: Scaling, example: FileContents, count: int, map_tables: MapTables
) -> tuple[Scaling, SquareNorms]:
    """The scaling and the training rows' norms under it. The rows settle an unset `normalize`."""
    if config.data.form == "images":
        return scaling.fitted(count, map_tables), SquareNorms()
    is_unset = config.data.normalize is None
    if is_unset and is_sparse(example.features):
        sizes = ColumnSizes.measure(map_tables)
        scaling = replace(scaling, normalize=choose_normalization(sizes, count))
    scaling = scaling.fitted(count, map_tables)
    if example.encoding and scaling.normalize in ("standard", "clipped"):
        # Standardising would turn the 1 of a rare category into an extreme value.
        scaling = replace(scaling, scale=np.where(example.encoding.is_indicator, 1, scaling.scale))
    norms = scaling.norms(map_tables)
    if is_unset and scaling.normalize == "standard" and needs_clipping(norms):
        scaling = replace(scaling, normalize="clipped")
        norms = scaling.norms(map_tables)
    return scaling, norms


def _many_classes(config: Config, name: str, *parts: list[dict[str, Any]]) -> list[Label] | None:
    """The classes, if there are more than two and nothing asks for two."""
    if config.data.positive is not None or needs_two_classes(config):
        return None
    values = _label_values(config, *parts)
    if len(values) <= 2:
        return None
    if len(values) > MOST_CLASSES or any(isinstance(value, float) for value in values):
        raise InputError(
            f"The labels in {name} take {len(values):,} values ({first_few(map(quote, values))}), "
            "which are no classes. Check data.label, or pass (features, targets) from Python."
        )
    _check_test_labels(parts[1], values)
    return values


def _label_values(config: Config, *parts: list[dict[str, Any]]) -> list[Label]:
    """The labels of the training files, with the rows that were split from them."""
    train, test, aside = parts
    own = train + aside + ([] if config.data.test_path else test)
    return ordered(value for file in own for value, _ in file["labels"])


def _check_test_labels(test: list[dict[str, Any]], values: list[Label]) -> None:
    if (tested := {value for file in test for value, _ in file["labels"]}) - set(values):
        raise mismatch_error("The test rows", tested, values)


def _two_classes(
    config: Config, name: str, *parts: list[dict[str, Any]]
) -> tuple[list[Label], list[Label], float]:
    """The positive labels, the negative ones, and the positive rate of the training rows.

    `parts` are the summaries of the training, test and validation rows.
    """
    data = config.data
    train, test, aside = ([pair for file in files for pair in file["labels"]] for files in parts)
    values = _label_values(config, *parts)
    positive = choose_positive(values, data.positive, name)
    _check_test_labels(parts[1], values)
    for part, counts in (("training", train), ("test", test), ("validation", aside)):
        if len({value in positive for value, _ in counts}) == 1:
            remedy = "Check data.test_path" if data.test_path else "Change data.test_fraction"
            if aside and part != "test":
                remedy = "Change data.validation_fraction"
            raise InputError(
                f"The {part} rows of {name} have one class only. {remedy}, or add rows."
            )
    rate = sum(n for value, n in train if value in positive) / sum(n for _, n in train)
    return positive, [value for value in values if value not in positive], rate


def _owners(config: Config, train: Files, sizes: list[int]) -> GivenPartition | None:
    if COMMON not in train:
        ends = np.cumsum([sizes[worker] for worker in train])
        rows = np.split(np.arange(ends[-1]), ends[:-1])
        return GivenPartition(np.array(sizes), dict(zip(train, rows, strict=True)))
    sites = train[COMMON].sites
    if config.data.partition != "column" or sites is None:
        return None
    if config.workers != len(sites.values):
        what = f"data.site={config.data.site} has {len(sites.values):,} values"
        what = what if config.data.site is not None else f"there are {len(sites.values):,} users"
        raise InputError(
            f"workers={config.workers}, but {what}, and each is one worker. Leave workers unset."
        )
    owner = sites.codes[train[COMMON].rows]
    counts = np.bincount(owner, minlength=len(sites.values))
    if counts.min() < 2:
        raise InputError(
            f"The site {quote(sites.values[counts.argmin()])} has one row, and a worker needs a "
            "sample and a replacement. Merge it with another site, or remove it."
        )
    rows = np.split(np.argsort(owner, kind="stable"), np.cumsum(counts)[:-1])
    return GivenPartition(counts, dict(enumerate(rows)))


def _test_rows(
    config: Config, test: Files, table: Callable[[FileContents], Table], sizes: list[int]
) -> TestRows | None:
    """Test or validation rows. Workers weigh equally as in S, or the gap would be biased."""
    if not any(sizes):
        return None
    rows, clusters = chain([table(file) for file in test.values()]), _clusters(test)
    if COMMON not in test:
        own = np.array([sizes[worker] for worker in test])
        return TestRows(rows, 1 / (np.count_nonzero(sizes) * np.repeat(own, own)), own, clusters)
    sites = test[COMMON].sites
    if config.data.partition != "column" or sites is None:
        return replace(TestRows.evenly(rows), clusters=clusters)
    owner = sites.codes[test[COMMON].rows]
    counts = np.bincount(owner)
    return TestRows(rows, 1 / (np.count_nonzero(counts) * counts[owner]), clusters=clusters)


def _remarks(config: Config, positive: list[Label] | None) -> str:
    """Additions to the data's description: the positive labels, and whether sites are mixed."""
    data, text = config.data, ""
    if positive and positive != [1]:
        text += f" ({first_few(repr(value) for value in positive)})"
    if data.site is not None and data.partition != "column":
        text += "; sites are mixed (data.partition=column keeps them apart)"
    return text


def _per_file(
    files: Files, measure: Callable[[FileContents], Any], gather: Gather | None
) -> list[Any]:
    """`measure` of every process's files, in the order of the workers, whatever the layout.

    Everything that leaves a process passes through here. Without `gather`, nothing does.
    """
    values = [[key, measure(file)] for key, file in files.items()]
    if gather:
        values = [pair for theirs in gather(values) for pair in theirs]
    # Two processes hold each worker when the shadow is a group of its own.
    by_key = {pair[0]: pair[1] for pair in values}
    return [by_key[key] for key in sorted(by_key)]


def _column_summary(contents: FileContents) -> dict[str, Any]:
    """What the files must know of each other to agree on their features and labels."""
    features = contents.features
    return {
        "name": contents.name,
        "width": int(features.shape[1]),
        "columns": None if contents.cells is None else list(contents.cells),
        "labels": contents.labels.values,
        "decimal": contents.decimal,
        "remarks": contents.remarks,
        "white": contents.white,
        "base": int(np.min(features.indices, initial=1)) if is_sparse(features) else None,
    }


def _check_same_kind(summaries: list[dict[str, Any]]) -> None:
    """Refuse files whose features cannot be matched: they have no names, and differ in number."""
    first = summaries[0]
    for other in summaries[1:]:
        pair = f"{first['name']} and {other['name']}"
        if any(
            (first[key] is None) != (other[key] is None) for key in ("base", "columns", "white")
        ):
            raise InputError(f"{pair} are different kinds of file. Save them in one format.")
        widths = [len(file["columns"] or ()) or file["width"] for file in (first, other)]
        is_named = first["columns"] and NO_HEADER not in (*first["remarks"], *other["remarks"])
        if first["base"] is None and not is_named and widths[0] != widths[1]:
            raise InputError(
                f"{pair} have {widths[0]} and {widths[1]} features. Give both the same."
            )


def _check_test_columns(encoding: Encoding, train: Files, others: list[Files]) -> None:
    """Refuse test rows that lack a column, unless their own site's training rows do too."""
    for key, file in (pair for files in others for pair in files.items()):
        own = train.get(key)
        needed = by_name(own.cells or {}, encoding.columns) if own else encoding.columns
        found = by_name(file.cells or {}, encoding.columns)
        if lacking := [name for name in needed if name not in found]:
            raise InputError(
                f"{file.name} lacks the column {lacking[0]!r}, which the training rows have. "
                "Add it there, or to data.drop."
            )


def _shared_columns(summaries: list[dict[str, Any]]) -> _ColumnLayout:
    """The layout of files whose columns have no names."""
    if summaries[0]["base"] is None:
        return _ColumnLayout(summaries[0]["width"])
    base = min(file["base"] for file in summaries)
    return _ColumnLayout(max(file["width"] for file in summaries) - base, base)
