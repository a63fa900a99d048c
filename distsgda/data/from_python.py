"""Building a `Source` from the data, shards and neighbouring data that `train` is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from distsgda._torch import pytree
from distsgda.config import Config
from distsgda.data import python_objects
from distsgda.data.checks import require_features, require_memory
from distsgda.data.facts import DataFacts
from distsgda.data.holding_out import held_out, require_validation_rows
from distsgda.data.labels import canonical, check_same_labels, choose_positive
from distsgda.data.normalization import NormMeter, Scaling, SquareNorms, with_norms
from distsgda.data.rows import (
    NO_ROWS,
    Indices,
    Matrix,
    Table,
    chain,
    digest,
    is_sparse,
    longest_row,
    stays_sparse,
)
from distsgda.data.source import GivenPartition, Source, Supplied, TestRows, TrainingRows, describe
from distsgda.errors import InputError

_BOOKKEEPING_BYTES = 48
"""For each row: its label, its origin and its place in a shuffle."""


def source_from_python(config: Config, supplied: Supplied, share: float) -> Source:
    """The source that these objects make. This process holds a `share` of the workers."""
    reader = _ObjectReader(config, share)
    train, count, validation = _training_rows(config, supplied, reader)
    statistics = _RowStatistics()
    train = replace(train, labels=statistics.read(train.table, "the data", config.dtype))
    blank = train.table.take(NO_ROWS)

    def checked(rows: TestRows, name: str) -> TestRows:
        table, labels = rows.table, statistics.read(rows.table, name, config.dtype)
        if train.labels is not None and labels is not None:
            check_same_labels(train.labels[:count], labels, name)
            table = python_objects.with_label_type(table, labels, train.labels.dtype)
        _check_form(table, blank, name)
        return replace(rows, table=table)

    test = None
    if supplied.test_data is not None:
        test = checked(TestRows.evenly(reader.table(supplied.test_data, "test_data")), "test_data")
    if supplied.validation_data is not None:
        validation = TestRows.evenly(reader.table(supplied.validation_data, "validation_data"))
    if validation:
        # Or the same rows would have one hash as test rows and as validation rows.
        statistics.fingerprint += "validation"
        validation = checked(validation, "validation_data")

    sparse = statistics.sparse_cells > 0 and stays_sparse(
        config.data.sparse, statistics.sparse_cells, statistics.sparse_entries
    )
    first = pytree.tree_leaves(blank)[0]
    if statistics.sparse_cells and not sparse:
        require_features(config, first.shape[-1], int(statistics.sparse_cells * share))
    tables = [train.table, test.table] if test else [train.table]
    scaling, norms = _scaling(config, tables, count, sparse)
    facts = DataFacts(image_shape=_image_shape(first) if config.data.form == "images" else None)
    if scaling:
        facts = replace(facts, features=scaling.width, sparse=bool(scaling.sparse))
        own, *others = norms or statistics.norms[: len(tables)]
        facts = with_norms(facts, own, SquareNorms.joined(others))
    if train.labels is not None:
        facts = _with_label_facts(facts, train.labels[:count], config)

    def finish(chunk: Any) -> Any:
        members, structure = pytree.tree_flatten(chunk)
        if scaling and scaling.normalize != "none":
            members[0] = scaling(members[0])
        members = [m.toarray() if is_sparse(m) and not sparse else m for m in members]
        members = [python_objects.cast(member, config.dtype) for member in members]
        return pytree.tree_unflatten(members, structure)

    gives_floats = pytree.tree_leaves(finish(blank))[0].dtype.kind == "f"
    preprocessing = scaling.to_json() | {"features": reader.order.names.get(0)} if scaling else {}
    owners = train.owners
    partition = owners and (owners.sizes.tolist(), owners.hold_back, owners.changes)
    return Source(
        facts,
        digest([], statistics.fingerprint, count, partition),
        describe("supplied data", count, facts),
        replace(train, table=train.table.map(finish)),
        test and replace(test, table=test.table.map(finish)),
        preprocessing if gives_floats else {},
        slots=statistics.slots,
        validation=validation and replace(validation, table=validation.table.map(finish)),
    )


@dataclass
class _RowStatistics:
    """The hash, sparsity and norms of the rows, from one pass, since a Dataset is slow to read."""

    fingerprint: str = ""
    sparse_cells: int = 0
    sparse_entries: int = 0
    slots: int = 0
    norms: list[SquareNorms] = field(default_factory=list)
    """Of each table read, before any normalisation."""

    def read(self, table: Table, name: str, dtype: str) -> Matrix | None:
        """Check and note the table's rows, and return their labels."""
        labels: list[Matrix] = []
        blank, _ = python_objects.features_and_labels(table.take(NO_ROWS))
        done, meter = 0, NormMeter(0 if blank is None else blank.shape[1])
        for chunk in table.chunks():
            members = pytree.tree_leaves(chunk)
            python_objects.check_finite(chunk, name, dtype, done)
            self.fingerprint = digest(members, self.fingerprint)
            for member in filter(is_sparse, members):
                self.sparse_cells += member.shape[0] * member.shape[1]
                self.sparse_entries += member.nnz
                self.slots = max(self.slots, longest_row(member))
            features, own_labels = python_objects.features_and_labels(chunk)
            if features is not None:
                meter.add(python_objects.cast(features, dtype))
            labels.append(own_labels)
            done += members[0].shape[0]
        self.norms.append(meter.result())
        return None if labels[0] is None else np.concatenate(labels)


class _ObjectReader:
    """Turns one run's data objects into tables whose columns match, if there is room for them."""

    def __init__(self, config: Config, share: float) -> None:
        self.config, self.share, self.order = config, share, python_objects.ColumnOrder()
        self.needed = 0.0

    def table(self, data: Any, name: str) -> Table:
        """The object's rows. Its size is judged from the first, before any other is read."""
        table = python_objects.as_table(self.order.arrange(data, name), name)
        first = pytree.tree_leaves(table.take(np.arange(1)))
        for member in filter(is_sparse, first):
            require_features(self.config, member.shape[1], 0)
        self.needed += table.count * _BOOKKEEPING_BYTES
        remedy = "Give fewer rows"
        if python_objects.is_dataset(data):
            size = sum(python_objects.cast(member, self.config.dtype).nbytes for member in first)
            self.needed += table.count * size * self.share
            remedy = "A Dataset is read whole: give a Subset of it"
        require_memory(
            self.config.data, self.needed, f"Reading the {table.count:,} rows of {name}", remedy
        )
        return table


def _training_rows(
    config: Config, supplied: Supplied, reader: _ObjectReader
) -> tuple[TrainingRows, int, TestRows | None]:
    """The training rows, their number without an explicit S′'s, and rows split off to validate."""
    if supplied.shards is None:
        if config.data.partition == "column":
            raise InputError("data.partition=column needs a file. In Python, pass shards=[...].")
        (table,), (origin,), validation = _set_aside(config, [reader.table(supplied.data, "data")])
        return TrainingRows(table, origin), table.count, validation

    tables = [reader.table(shard, f"shards[{i}]") for i, shard in enumerate(supplied.shards)]
    blank = tables[0].take(NO_ROWS)
    for worker, table in enumerate(tables):
        _check_form(table, blank, f"shards[{worker}]")
    tables, origins, validation = _set_aside(config, tables)
    sizes = np.array([table.count for table in tables])
    count = int(sizes.sum())
    rows = dict(enumerate(np.split(np.arange(count), np.cumsum(sizes)[:-1])))

    changes: dict[int, tuple[int, int]] = {}
    if supplied.neighbours is not None:
        _check_neighbour_settings(config, supplied.neighbours, sizes.tolist())
        for worker, given in enumerate(supplied.neighbours):
            neighbour = reader.table(given, f"neighbours[{worker}]")
            _check_form(neighbour, blank, f"neighbours[{worker}]")
            if len(changed := _changed_rows(tables[worker], neighbour, worker)):
                changes[worker] = int(changed[0]), count + len(changes)
                tables.append(neighbour.only(changed))
                origins.append(changed)
    # `shadow` has no say: S must be the same whether or not S′ is trained.
    hold_back = config.perturb != "none" and supplied.neighbours is None
    owners = GivenPartition(sizes, rows, hold_back, changes)
    return TrainingRows(chain(tables), np.concatenate(origins), owners=owners), count, validation


def _set_aside(
    config: Config, tables: list[Table]
) -> tuple[list[Table], list[Indices], TestRows | None]:
    """The tables less `data.validation_fraction`, the rows that they keep, and the others."""
    if not config.data.validation_fraction:
        return tables, [np.arange(table.count) for table in tables], None
    kept, aside = [], []
    for part, table in enumerate(tables):
        name = "the data" if len(tables) == 1 else f"shards[{part}]"
        labels = _RowStatistics().read(table, name, config.dtype)
        labels = np.zeros(table.count) if labels is None else labels
        picked = held_out(
            config.data, "validation", part, np.unique(labels, return_inverse=True)[1]
        )
        kept.append(np.flatnonzero(~picked))
        aside.append(table.only(np.flatnonzero(picked)))
    counts = np.array([table.count for table in aside])
    require_validation_rows(config.data, counts.sum())
    weights = 1 / (np.count_nonzero(counts) * np.repeat(counts, counts))
    return [*map(Table.only, tables, kept)], kept, TestRows(chain(aside), weights)


def _check_form(table: Table, blank: Any, name: str) -> None:
    def form(nest: Any) -> Any:
        def member_form(member: Matrix) -> str:
            kind = "float" if member.dtype.kind == "f" else member.dtype
            return f"{'sparse ' * is_sparse(member)}{kind}{list(member.shape[1:])}"

        return pytree.tree_map(member_form, nest)

    got, wanted = form(table.take(NO_ROWS)), form(blank)
    if str(got) != str(wanted):
        raise InputError(
            f"A row of {name} has the form {got}, and a training row {wanted}. Make them alike."
        )


def _check_neighbour_settings(config: Config, neighbours: Sequence[Any], sizes: list[int]) -> None:
    if len(neighbours) != len(sizes):
        raise InputError(f"There are {len(neighbours)} neighbours for {len(sizes)} shards.")
    if config.perturb in ("single", "extreme"):
        raise InputError(f"neighbours already says what S′ is. Leave out perturb={config.perturb}.")
    if config.samples_per_worker and set(sizes) != {config.samples_per_worker}:
        raise InputError("With neighbours, shards are used whole. Leave out samples_per_worker.")


def _changed_rows(shard: Table, neighbour: Table, worker: int) -> Matrix:
    rule = "A neighbour is its shard with at most one row replaced."
    if neighbour.count != shard.count:
        raise InputError(
            f"neighbours[{worker}] has {neighbour.count} rows and its shard {shard.count}. {rule}"
        )
    everything = np.arange(shard.count)
    old, new = (pytree.tree_leaves(table.take(everything)) for table in (shard, neighbour))
    python_objects.check_finite(new, f"neighbours[{worker}]", "float64")
    changed = np.unique(
        np.concatenate([(a != b).nonzero()[0] for a, b in zip(old, new, strict=True)])
    )
    if len(changed) > 1:
        raise InputError(f"neighbours[{worker}] differs in {len(changed)} rows. {rule}")
    return changed.astype(np.int64)


def _scaling(
    config: Config, tables: list[Table], count: int, sparse: bool
) -> tuple[Scaling | None, list[SquareNorms]]:
    """The scaling of the feature matrix, if there is one, and each table's norms if they change."""
    normalize = config.data.normalize or "none"
    blank, _ = python_objects.features_and_labels(tables[0].take(NO_ROWS))
    if blank is None:
        if normalize != "none":
            raise InputError(
                f"data.normalize={normalize} needs a matrix, or a pair (matrix, labels). "
                "Scale other data yourself."
            )
        return None, []
    scaling = Scaling(blank.shape[1], config.dtype, sparse and is_sparse(blank), normalize)
    if normalize == "none":
        return scaling, []
    features = [table.map(lambda chunk: pytree.tree_leaves(chunk)[0]) for table in tables]
    scaling = scaling.fitted(count, partial(_map_one, features[0].only(np.arange(count))))
    return scaling, [scaling.norms(partial(_map_one, table)) for table in features]


def _map_one(table: Table, measure: Callable[[Table], Any]) -> list[Any]:
    return [measure(table)]


def _image_shape(member: Matrix) -> tuple[int, int] | None:
    return member.shape[-2:] if member.shape[1:-2] in ((), (1,)) and member.ndim > 2 else None


def _with_label_facts(facts: DataFacts, labels: Matrix, config: Config) -> DataFacts:
    """The facts with the positive label and its rate. Labels reach the loss as they were given."""
    values = np.unique(labels).astype(float).tolist()
    if len(values) != 2 and config.data.positive is None:
        return facts
    setting = config.data.positive
    setting = float(setting) if isinstance(setting, bool) else setting
    positive = choose_positive(list(map(canonical, values)), setting, "the data")
    if len(positive) > 1:
        raise InputError("Supplied labels stay as they are, so data.positive takes one value.")
    label = float(positive[0])
    return replace(facts, positive_label=label, positive_rate=float(np.mean(labels == label)))
