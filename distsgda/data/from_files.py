"""Building a `Source` from files or a named set: matched columns, normalised rows, binary labels.

One file and one file a worker take the same path: each figure is combined from aggregates of
the files, in the order of the workers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distsgda.config import Config
from distsgda.data.checks import first_few, quote, require_features
from distsgda.data.facts import DataFacts
from distsgda.data.holding_out import require_validation_rows
from distsgda.data.labels import Label, choose_positive, mismatch_error, ordered, too_many_error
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

    known, unseen = per_file(_column_summary)
    columns = _shared_columns(known + unseen)
    train, test, validation = (
        {key: columns.arrange(f) for key, f in files.items()} for files in (train, test, validation)
    )
    if gather:
        _check_shareable(config, [*train.values(), *test.values()])
    known, unseen = per_file(_summarise)
    aside = _per_file(validation, _summarise, gather) if validation else []
    require_validation_rows(config.data, sum(file["rows"] for file in aside))
    count = sum(file["rows"] for file in known)
    example = next(iter(train.values()))

    scaling = _unfitted_scaling(config, example, known + unseen)
    scaling, norms = _fitted(config, scaling, example, count, map_features(train))
    facts = DataFacts(columns.width, scaling.sparse)
    preprocessing = scaling.to_json() | {"features": columns.names, "base": columns.index_base}
    positive = None
    if config.data.form == "images":
        facts = replace(facts, image_shape=example.image_shape)
    else:
        positive, negative, rate = _two_classes(config, name, known, unseen, aside)
        facts = replace(facts, positive_rate=rate, positive_label=1.0)
        facts = with_norms(facts, norms, scaling.norms(map_features(test)))
        preprocessing |= {"positive": positive, "negative": negative}

    def labels(file: FileContents) -> Matrix:
        if positive is None:
            return np.array(file.labels.values, np.int64)[file.labels.codes[file.rows]]
        return file.labels.among(positive)[file.rows].astype(config.dtype)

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


@dataclass(frozen=True)
class _ColumnLayout:
    """The feature columns that all files share, and their order."""

    width: int
    names: list[str] | None
    index_base: int | None
    """What LIBSVM files call the first feature. They do not say, so all must be seen to tell."""

    def arrange(self, contents: FileContents) -> FileContents:
        """The file with its features in this layout."""
        features = contents.features
        if self.index_base is not None:
            entries = (features.data, features.indices - self.index_base, features.indptr)
            features = type(features)(entries, shape=(features.shape[0], self.width))
        elif self.names and contents.columns and contents.columns != self.names:
            places = {name: place for place, name in enumerate(contents.columns)}
            features = features[:, [places[name] for name in self.names]]
        return replace(contents, features=features, columns=self.names)


def _features(file: FileContents) -> Table:
    return table_of(file.features).only(file.rows)


def _clusters(files: Files) -> Matrix | None:
    codes = [file.groups.codes[file.rows] for file in files.values() if file.groups]
    return np.concatenate(codes) if len(codes) == len(files) else None


def _check_shareable(config: Config, files: list[FileContents]) -> None:
    """Refuse labels with many values, such as names, before processes exchange them."""
    is_binary = config.data.positive is None and config.data.form == "rows"
    for file in files:
        if len(file.labels.values) > (2 if is_binary else _MOST_SHARED_LABELS):
            raise too_many_error(file.labels.values, file.name)


def _summarise(file: FileContents) -> dict[str, Any]:
    rows, labels = file.rows, file.labels
    counts = np.bincount(labels.codes[rows], minlength=len(labels.values)).tolist()
    content = [file.features, labels.codes, rows, *([file.sites.codes] if file.sites else [])]
    return {
        "rows": len(rows),
        "entries": int(file.features.size) * len(rows) // len(labels.codes),
        "longest": longest_row(file.features),
        "labels": [pair for pair in zip(labels.values, counts, strict=True) if pair[1]],
        "digest": digest(content, labels.values, file.columns),
    }


def _unfitted_scaling(
    config: Config, example: FileContents, files: list[dict[str, Any]]
) -> Scaling:
    data, width = config.data, example.features.shape[1]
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
    norms = scaling.norms(map_tables)
    if is_unset and scaling.normalize == "standard" and needs_clipping(norms):
        scaling = replace(scaling, normalize="clipped")
        norms = scaling.norms(map_tables)
    return scaling, norms


def _two_classes(
    config: Config, name: str, *parts: list[dict[str, Any]]
) -> tuple[list[Label], list[Label], float]:
    """The positive labels, the negative ones, and the positive rate of the training rows.

    `parts` are the summaries of the training, test and validation rows.
    """
    data = config.data
    train, test, aside = ([pair for file in files for pair in file["labels"]] for files in parts)
    values = ordered(value for value, _ in train + aside + ([] if data.test_path else test))
    positive = choose_positive(values, data.positive, name)
    if (tested := {value for value, _ in test}) - set(values):
        raise mismatch_error("The test rows", tested, values)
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
        raise InputError(
            f"workers={config.workers}, but data.site={config.data.site} has "
            f"{len(sites.values):,} values, and each is one worker. Leave workers unset."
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
    """What `_shared_columns` needs to know about a file."""
    features = contents.features
    return {
        "name": contents.name,
        "width": int(features.shape[1]),
        "columns": contents.columns,
        "white": contents.white,
        "base": int(np.min(features.indices, initial=1)) if is_sparse(features) else None,
    }


def _shared_columns(summaries: list[dict[str, Any]]) -> _ColumnLayout:
    """The columns of the first file, which every other must have too."""
    first = summaries[0]
    for other in summaries[1:]:
        pair = f"{first['name']} and {other['name']}"
        if any(
            (first[key] is None) != (other[key] is None) for key in ("base", "columns", "white")
        ):
            raise InputError(f"{pair} are different kinds of file. Save them in one format.")
        if odd := sorted(set(first["columns"] or ()) ^ set(other["columns"] or ())):
            raise InputError(
                f"Only one of {pair} has the column {odd[0]!r}. Add it to the other, or to "
                "data.drop."
            )
        if first["base"] is None and first["width"] != other["width"]:
            raise InputError(
                f"{pair} have {first['width']} and {other['width']} features. Give both the same."
            )
    if first["base"] is None:
        return _ColumnLayout(first["width"], first["columns"], None)
    base = min(file["base"] for file in summaries)
    return _ColumnLayout(max(file["width"] for file in summaries) - base, None, base)
