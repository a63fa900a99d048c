"""Building a `Source` from the data, shards and neighbouring data that `train` is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.config import Config
from distsgda.data import python_objects
from distsgda.data.checks import first_few, require_features, require_memory
from distsgda.data.datasets import DatasetReader
from distsgda.data.facts import DataFacts
from distsgda.data.holding_out import held_out, require_validation_rows
from distsgda.data.labels import canonical, check_same_labels, choose_positive
from distsgda.data.normalization import NormMeter, Scaling, SquareNorms, with_norms
from distsgda.data.partitions import BY_LABEL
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
from distsgda.randomness import Stream

_BOOKKEEPING_BYTES = 56
"""For each row: its label, its checksum, its origin and its place in a shuffle."""
_SAMPLE, _LARGEST_SAMPLE = 1024, 32_768
"""So many items of a streamed Dataset give its identity and its facts."""
_RARE_ROWS = 100
"""The sample grows until it has so many rows of each of two classes."""
_TRIED_ITEMS = {False: 16, True: 128}
"""Of a Dataset that is held, and so read twice anyway, and of a streamed one."""
_COMPARED_ROWS = 16


def source_from_python(config: Config, supplied: Supplied, share: float, room: float) -> Source:
    """The source that these objects make. This process holds a `share` of the workers.

    Datasets are held as long as they fit in `room` bytes, and are otherwise read as needed.
    """
    reader = _ObjectReader(config, share, room)
    train, count, validation = _training_rows(config, supplied, reader)
    statistics = _RowStatistics()
    blank = train.table.take(NO_ROWS)
    seen, labels = statistics.read(train.table, "the data", config, count)
    seen_count = int(np.sum(seen < count))
    # Only now have all the items of a small Dataset had the chance to draw.
    is_live = train.table.is_streamed or any(each.is_random for each in reader.datasets)
    if is_live:
        statistics.fingerprint += "live"
        if any(map(is_sparse, pytree.tree_leaves(blank))):
            raise InputError("Sparse shards cannot go with a live Dataset. Make them dense.")
    known = None if labels is None else labels[:seen_count]
    if train.table.is_streamed:
        labels = _labels(train.table) if config.data.partition in BY_LABEL else None
    train, tables = replace(train, labels=labels, is_live=is_live), [train.table.only(seen)]

    def checked(rows: TestRows, name: str) -> TestRows:
        table = rows.table
        seen, labels = statistics.read(table, name, config, table.count)
        if name == "test_data":
            tables.append(table.only(seen))
        if known is not None and labels is not None:
            check_same_labels(known, labels, name)
            table = python_objects.with_label_type(table, labels, known.dtype)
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
    scaling, norms = _scaling(config, tables, seen_count, sparse)
    facts = DataFacts(image_shape=_image_shape(first) if config.data.form == "images" else None)
    if scaling:
        facts = replace(facts, features=scaling.width, sparse=bool(scaling.sparse))
        own, *others = norms or statistics.norms[: len(tables)]
        facts = with_norms(facts, own, SquareNorms.joined(others))
    if known is not None:
        facts = _with_label_facts(facts, known, config)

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
        describe("supplied data", count, facts) + _remark(train),
        replace(train, table=train.table.map(finish)),
        test and replace(test, table=test.table.map(finish)),
        preprocessing if gives_floats else {},
        slots=statistics.slots,
        validation=validation and replace(validation, table=validation.table.map(finish)),
    )


def _sample(count: int, size: int) -> Indices:
    """About `size` of so many rows, ascending. A larger sample contains a smaller one."""
    if count <= size:
        return np.arange(count)
    some = randomness.integers(randomness.keys(0, Stream.HOLDOUT, np.arange(size)), count)
    return np.union1d(some, [0, count - 1])


def _labels(table: Table) -> Matrix | None:
    """The label of every row, which takes a pass over them, if the rows are pairs."""
    if python_objects.features_and_labels(table.take(NO_ROWS))[1] is None:
        return None
    labels: list[Matrix] = [python_objects.features_and_labels(rows)[1] for rows in table.chunks()]
    return np.concatenate(labels)


def _has_rare_class(labels: Matrix | None, positive: object) -> bool:
    """Whether these labels are of two classes, and too few are of one to tell its rate."""
    counts = [] if labels is None else np.unique(labels, return_counts=True)[1].tolist()
    counts += [0] * (len(counts) == 1 and positive is not None)
    return len(counts) == 2 and min(counts) < _RARE_ROWS


def _remark(train: TrainingRows) -> str:
    if train.table.is_streamed:
        return "; read as needed"
    return "; transformed anew at each use" * train.is_live


@dataclass
class _RowStatistics:
    """The hash, sparsity and norms of the rows, from one pass, since a Dataset is slow to read."""

    fingerprint: str = ""
    sparse_cells: int = 0
    sparse_entries: int = 0
    slots: int = 0
    norms: list[SquareNorms] = field(default_factory=list)
    """Of each table read, before any normalisation."""

    def read(
        self, table: Table, name: str, config: Config, count: int
    ) -> tuple[Indices, Matrix | None]:
        """Check and note all rows, or a sample if they are streamed. Gives them and their labels.

        Rows from `count` on belong to an explicit S′, and are always read.
        """
        blank, _ = python_objects.features_and_labels(table.take(NO_ROWS))
        meter, size = NormMeter(0 if blank is None else blank.shape[1]), table.count
        if table.is_streamed:
            self.fingerprint, size = f"{self.fingerprint}some of {table.count}", _SAMPLE
        rows = np.append(_sample(count, size), np.arange(count, table.count))
        labels = self._note(table, rows, name, config.dtype, meter)
        while size < min(count, _LARGEST_SAMPLE) and _has_rare_class(labels, config.data.positive):
            size *= 2
            more = np.setdiff1d(_sample(count, size), rows)
            found: list[Matrix] = [labels, self._note(table, more, name, config.dtype, meter)]
            rows = np.append(rows, more)
            rows, labels = np.sort(rows), np.concatenate(found)[np.argsort(rows)]
        self.norms.append(meter.result())
        return rows, labels

    def _note(
        self, table: Table, rows: Indices, name: str, dtype: str, meter: NormMeter
    ) -> Matrix | None:
        labels: list[Matrix] = []
        done = 0
        for chunk in table.only(rows).chunks():
            members = pytree.tree_leaves(chunk)
            python_objects.check_finite(chunk, name, dtype, rows[done:])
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
        return None if labels[0] is None else np.concatenate(labels)


class _ObjectReader:
    """Turns one run's data objects into tables whose columns match, if there is room for them."""

    def __init__(self, config: Config, share: float, room: float) -> None:
        self.config, self.share, self.order = config, share, python_objects.ColumnOrder()
        self.needed = 0.0
        """Bytes so far, in this process."""
        self.room = room
        """Bytes left to a process with all the workers, so that every layout streams alike."""
        self.datasets: list[DatasetReader] = []

    def table(self, data: Any, name: str) -> Table:
        """The rows of one object."""
        return self.tables({name: data})[0]

    def tables(self, named: Mapping[str, Any]) -> list[Table]:
        """The rows of several objects. Their Datasets are all held, or else all streamed.

        Sizes are judged from the first rows, before any other is read.
        """
        earlier, data = len(self.datasets), self.config.data
        tables = [self.open(each, name) for name, each in named.items()]
        datasets, count = self.datasets[earlier:], sum(table.count for table in tables)
        size, bookkeeping = sum(each.size for each in datasets), count * _BOOKKEEPING_BYTES
        is_streamed = bool(datasets) and bookkeeping + size > self.room
        size *= not is_streamed
        self.room -= bookkeeping + size
        self.needed += bookkeeping + size * self.share
        remedy = (
            "Set data.max_gb below their size to read them as needed" if size else "Give fewer rows"
        )
        require_memory(
            data, self.needed, f"Reading the {count:,} rows of {first_few(named)}", remedy
        )
        for each in datasets:
            each.is_streamed = is_streamed
            each.try_out(max(2, _TRIED_ITEMS[is_streamed] // len(datasets)))
        return [replace(table, is_streamed=is_streamed) for table in tables]

    def open(self, data: Any, name: str) -> Table:
        """The rows of an object, with no room set aside for them."""
        if python_objects.is_dataset(data):
            self.datasets.append(DatasetReader(data, name, self.config.dtype))
            return self.datasets[-1].table
        table = python_objects.as_table(self.order.arrange(data, name), name)
        for member in filter(is_sparse, pytree.tree_leaves(table.take(NO_ROWS))):
            require_features(self.config, member.shape[1], 0)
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

    tables = reader.tables({f"shards[{i}]": shard for i, shard in enumerate(supplied.shards)})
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
            neighbour = reader.open(given, f"neighbours[{worker}]")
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
        name, labels = "the data" if len(tables) == 1 else f"shards[{part}]", None
        if not table.is_streamed:
            _, labels = _RowStatistics().read(table, name, config, table.count)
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
    found = []
    at_once = _COMPARED_ROWS if shard.is_streamed else shard.count
    for rows in np.split(np.arange(shard.count), range(at_once, shard.count, at_once)):
        old, new = (pytree.tree_leaves(table.take(rows)) for table in (shard, neighbour))
        python_objects.check_finite(new, f"neighbours[{worker}]", "float64", rows)
        found += [rows[(a != b).nonzero()[0]] for a, b in zip(old, new, strict=True)]
    changed = np.unique(np.concatenate(found))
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
