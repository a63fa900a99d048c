"""A source of (features, labels) from the records of files or of a named set.

One file and one file a worker take the same path: each figure is combined from aggregates of
the files, in the order of the workers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distsgda.config import Config
from distsgda.data import alignment
from distsgda.data.columns import ColumnSizes, Survey, choose_normalization, needs_clipping
from distsgda.data.facts import DataFacts
from distsgda.data.federation import COMMON, Federation
from distsgda.data.labels import Label, choose_positive, ordered, other_labels, too_many
from distsgda.data.limits import require_features
from distsgda.data.messages import quote, some
from distsgda.data.norms import SquareNorms, with_norms
from distsgda.data.records import Records
from distsgda.data.scaling import Scaling
from distsgda.data.source import Owners, Source, Testing, Training, describe
from distsgda.data.tables import (
    Matrix,
    Table,
    chain,
    digest,
    is_sparse,
    longest_row,
    stays_sparse,
    table_of,
)
from distsgda.errors import InputError

Files = dict[int, Records]
"""By worker, or under COMMON."""

_MOST_SHARED_LABELS = 100


def load_labelled(
    config: Config, name: str, train: Files, test: Files, federation: Federation
) -> Source:
    def survey(measure: Callable[[Records], Any]) -> tuple[list[Any], list[Any]]:
        return federation.survey(train, measure), federation.survey(test, measure)

    def survey_features(files: Files) -> Survey:
        return lambda measure: federation.survey(files, lambda file: measure(_features(file)))

    known, unseen = survey(alignment.outline)
    columns = alignment.agree(known + unseen)
    train, test = ({key: columns.arrange(f) for key, f in files.items()} for files in (train, test))
    if federation.gather:
        _check_shareable(config, [*train.values(), *test.values()])
    known, unseen = survey(_summarise)
    count = sum(file["rows"] for file in known)
    example = next(iter(train.values()))

    scaling = _unfitted_scaling(config, example, known + unseen)
    scaling, norms = _fitted(config, scaling, example, count, survey_features(train))
    facts = DataFacts(columns.width, scaling.sparse)
    preprocessing = scaling.to_json() | {"features": columns.names, "base": columns.index_base}
    positive = None
    if config.data.form == "images":
        facts = replace(facts, image_shape=example.image_shape)
    else:
        positive, negative, rate = _two_classes(config, name, known, unseen)
        facts = replace(facts, positive_rate=rate, positive_label=1.0)
        facts = with_norms(facts, norms, scaling.norms(survey_features(test)))
        preprocessing |= {"positive": positive, "negative": negative}

    def labels(file: Records) -> Matrix:
        if positive is None:
            return np.array(file.labels.values, np.int64)[file.labels.codes[file.rows]]
        return file.labels.among(positive)[file.rows].astype(config.dtype)

    def table(file: Records) -> Table:
        features, own_labels = _features(file), labels(file)
        return Table(features.count, lambda rows: (scaling(features.take(rows)), own_labels[rows]))

    training = Training(
        chain([table(file) for file in train.values()]),
        np.concatenate([file.rows for file in train.values()]),
        np.concatenate([labels(file) for file in train.values()]),
        _owners(config, train, [file["rows"] for file in known]),
        _clusters(train),
    )
    testing = _testing(config, test, table, [file["rows"] for file in unseen])
    return Source(
        facts,
        digest([], *(file["digest"] for file in known + unseen), len(known)),
        describe(name, count, facts) + _remarks(config, positive),
        training,
        testing and replace(testing, clusters=_clusters(test)),
        preprocessing,
        private=COMMON not in train,
        slots=max(file["longest"] for file in known + unseen),
    )


def _features(file: Records) -> Table:
    return table_of(file.features).only(file.rows)


def _clusters(files: Files) -> Matrix | None:
    codes = [file.groups.codes[file.rows] for file in files.values() if file.groups]
    return np.concatenate(codes) if len(codes) == len(files) else None


def _check_shareable(config: Config, files: list[Records]) -> None:
    """Label values are exchanged, so a column of names taken for the label must stop here."""
    is_binary = config.data.positive is None and config.data.form == "rows"
    for file in files:
        if len(file.labels.values) > (2 if is_binary else _MOST_SHARED_LABELS):
            raise too_many(file.labels.values, file.name)


def _summarise(file: Records) -> dict[str, Any]:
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


def _unfitted_scaling(config: Config, example: Records, files: list[dict[str, Any]]) -> Scaling:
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
    config: Config, scaling: Scaling, example: Records, count: int, survey: Survey
) -> tuple[Scaling, SquareNorms]:
    """The scaling and the training rows' norms under it. The rows settle an unset `normalize`."""
    if config.data.form == "images":
        return scaling.fitted(count, survey), SquareNorms()
    is_unset = config.data.normalize is None
    if is_unset and is_sparse(example.features):
        sizes = ColumnSizes.measure(survey)
        scaling = replace(scaling, normalize=choose_normalization(sizes, count))
    scaling = scaling.fitted(count, survey)
    norms = scaling.norms(survey)
    if is_unset and scaling.normalize == "standard" and needs_clipping(norms):
        scaling = replace(scaling, normalize="clipped")
        norms = scaling.norms(survey)
    return scaling, norms


def _two_classes(
    config: Config, name: str, known: list[dict[str, Any]], unseen: list[dict[str, Any]]
) -> tuple[list[Label], list[Label], float]:
    """The positive labels, the negative ones, and the positive rate of the training rows."""
    data = config.data
    train, test = ([pair for file in files for pair in file["labels"]] for files in (known, unseen))
    values = ordered(value for value, _ in (train if data.test_path else train + test))
    positive = choose_positive(values, data.positive, name)
    if (tested := {value for value, _ in test}) - set(values):
        raise other_labels("The test rows", tested, values)
    for part, counts in (("training", train), ("test", test)):
        if len({value in positive for value, _ in counts}) == 1:
            remedy = "Check data.test_path" if data.test_path else "Change data.test_fraction"
            raise InputError(
                f"The {part} rows of {name} have one class only. {remedy}, or add rows."
            )
    rate = sum(n for value, n in train if value in positive) / sum(n for _, n in train)
    return positive, [value for value in values if value not in positive], rate


def _owners(config: Config, train: Files, sizes: list[int]) -> Owners | None:
    if COMMON not in train:
        ends = np.cumsum([sizes[worker] for worker in train])
        rows = np.split(np.arange(ends[-1]), ends[:-1])
        return Owners(np.array(sizes), dict(zip(train, rows, strict=True)))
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
    return Owners(counts, dict(enumerate(rows)))


def _testing(
    config: Config, test: Files, table: Callable[[Records], Table], sizes: list[int]
) -> Testing | None:
    """Workers weigh equally in S, so they must in the test rows too, or the gap would be biased."""
    if not any(sizes):
        return None
    rows = chain([table(file) for file in test.values()])
    if COMMON not in test:
        own = np.array([sizes[worker] for worker in test])
        return Testing(rows, 1 / (np.count_nonzero(sizes) * np.repeat(own, own)), counts=own)
    sites = test[COMMON].sites
    if config.data.partition != "column" or sites is None:
        return Testing.evenly(rows)
    owner = sites.codes[test[COMMON].rows]
    counts = np.bincount(owner)
    return Testing(rows, 1 / (np.count_nonzero(counts) * counts[owner]))


def _remarks(config: Config, positive: list[Label] | None) -> str:
    """What the user might not expect."""
    data, text = config.data, ""
    if positive and positive != [1]:
        text += f" ({some(repr(value) for value in positive)})"
    if data.site is not None and data.partition != "column":
        text += "; sites are mixed (data.partition=column keeps them apart)"
    return text
