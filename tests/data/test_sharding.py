from dataclasses import replace

import numpy as np
import pytest
import torch
from data_helpers import by_worker, load_shards, settings, weighted_rows

from distsgda._torch import pytree
from distsgda.data import Supplied
from distsgda.errors import InputError

PARTITIONS = ["iid", "contiguous", "dirichlet", "sorted"]
NUMBERED = Supplied(
    data=(torch.arange(400.0)[:, None], torch.arange(400) % 2),
    test_data=(-torch.arange(3.0)[:, None], torch.arange(3) % 2),
)
OWNED = Supplied(shards=[100.0 * w + torch.arange(3.0 + 2 * w)[:, None] for w in range(5)])
DRAWN = Supplied(draw=lambda rng, worker, count: worker + rng.random((count, 2)))
EVERY_KIND = [*((p, NUMBERED) for p in PARTITIONS), ("iid", OWNED), ("iid", DRAWN)]


def shards_of(supplied=NUMBERED, partition="iid", held=None, alpha=0.5, **others):
    config = settings({"partition": partition, "alpha": alpha}, **{"workers": 5} | others)
    return load_shards(config, supplied, held)[1]


@pytest.mark.parametrize("perturb", ["per_worker", "single", "extreme"])
@pytest.mark.parametrize(("partition", "supplied"), EVERY_KIND)
def test_the_layout_changes_nothing(partition, supplied, perturb):
    whole, *parts = (
        shards_of(supplied, partition, held, datasets=2, perturb=perturb)
        for held in (range(5), range(1), range(1, 3), range(3, 5))
    )
    assert [worker for part in parts for worker in by_worker(part)] == by_worker(whole)
    assert sum(part.train.weights[1].sum() for part in parts) == pytest.approx(1)
    if whole.test:
        tested = weighted_rows(whole.test)
        assert [row for part in parts for row in weighted_rows(part.test)] == tested
        assert sum(row[-1] for row in tested) == pytest.approx(1)


@pytest.mark.parametrize("size", [None, 7])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_shards_are_disjoint_and_no_shard_holds_a_replacement(partition, size):
    shards = shards_of(partition=partition, datasets=3, samples_per_worker=size, perturb="extreme")
    assert shards.rows.shape == (5, 3, size or 79)
    assert shards.spares.shape == (5, 3, 32 if size else 5)
    assert shards.table.columns[0][:, 0].tolist() == shards.origin.tolist()
    for dataset in range(3):
        used = np.append(shards.rows[:, dataset], shards.replacement[:, dataset])
        assert len(set(used)) == len(used)
        assert not set(shards.spares[:, dataset].ravel()) & set(shards.rows[:, dataset].ravel())
    assert np.array_equal(shards.positives, (shards.origin[shards.rows] % 2).sum(-1))


@pytest.mark.parametrize(("partition", "supplied"), [k for k in EVERY_KIND if k[1] is not OWNED])
def test_perturb_changes_the_neighbour_alone(partition, supplied):
    counts = {"per_worker": 5, "extreme": 5, "single": 1, "none": 0}
    all_shards = [shards_of(supplied, partition, datasets=4, perturb=name) for name in counts]
    for shards, count in zip(all_shards, counts.values(), strict=True):
        assert [w[0][0] for w in by_worker(shards)] == [w[0][0] for w in by_worker(all_shards[0])]
        assert shards.perturbed.sum(axis=0).tolist() == [count] * 4
        assert np.array_equal(shards.differs, shards.perturbed)
        assert np.array_equal(shards.replacement != shards.replaced, shards.perturbed)


def test_a_process_keeps_only_its_own_rows():
    assert shards_of(held=range(2, 3), samples_per_worker=10).table.count == 11


def test_contiguous_shards_follow_the_file():
    shards = shards_of(partition="contiguous", samples_per_worker=6)
    assert shards.origin[shards.rows].ravel().tolist() == list(range(30))


@pytest.mark.parametrize("supplied", [NUMBERED, DRAWN])
def test_a_larger_study_extends_a_smaller_one(supplied):
    def values(shards):
        column = pytree.tree_leaves(shards.table.columns)[0][:, 0].numpy()
        return column[shards.rows], column[shards.replacement], column[shards.replaced]

    small = values(shards_of(supplied, samples_per_worker=4, datasets=2))
    large = values(shards_of(supplied, samples_per_worker=9, datasets=3))
    assert np.array_equal(small[0], large[0][:, :2, :4])
    assert np.array_equal(small[1:], np.array(large[1:])[..., :2])
    assert not np.array_equal(large[0][:, 0], large[0][:, 1])
    assert not np.array_equal(
        small[0], values(shards_of(supplied, samples_per_worker=4, seed=1))[0]
    )


def test_label_skew_grows_as_alpha_falls():
    def spread(partition, alpha=1.0):
        shards = shards_of(partition=partition, alpha=alpha, workers=8, datasets=20)
        return np.std(shards.positives / shards.sizes)

    assert spread("dirichlet", 1000) < 0.1
    assert 0.2 < spread("dirichlet", 1) < 0.35  # Beta(1, 1) has the deviation 0.29.
    assert spread("dirichlet", 0.001) > 0.44
    assert spread("sorted") == 0.5


def test_a_skewed_workers_replacement_is_of_its_own_kind():
    shards = shards_of(partition="sorted", workers=4, datasets=5)
    assert np.array_equal(shards.origin[shards.replacement] % 2, shards.positives / 99)


def test_differs_looks_at_content():
    shards = shards_of(Supplied(data=(torch.ones(40, 3), torch.arange(40) % 2)), datasets=6)
    other_label = shards.origin[shards.replacement] % 2 != shards.origin[shards.replaced] % 2
    assert shards.perturbed.all() and not other_label.all()
    assert np.array_equal(shards.differs, other_label)
    assert not replace(shards, replacement=shards.replaced).differs.any()


def test_unequal_workers_weigh_equally_and_replace_from_their_own_rows():
    shards = shards_of(OWNED)
    assert shards.sizes[:, 0].tolist() == [2, 4, 6, 8, 10]
    owner = shards.table.columns[:, 0].numpy() // 100
    assert owner[shards.replacement[:, 0]].tolist() == [0, 1, 2, 3, 4]
    assert shards.replacement[0, 0] not in shards.rows[0, 0]
    assert (shards.rows[0, 0, 2:] == shards.rows[0, 0, 0]).all()
    mean = sum(weight * (batch // 100).mean() for batch, weight in shards.train.batches(0))
    assert mean == pytest.approx(2)


def test_synthetic_rows_come_from_their_worker_and_never_repeat():
    shards = shards_of(DRAWN, datasets=2, perturb="extreme", dtype="float32")
    rows = shards.table.columns
    assert rows.dtype == torch.float32 and shards.rows.shape == (5, 2, 100)
    for index in (shards.rows, shards.spares):
        assert (rows[index].floor() == torch.arange(5)[:, None, None, None]).all()
    everything = torch.cat([rows, shards.test.table.columns])
    assert len(everything.unique(dim=0)) == len(everything) == 5 * 2 * 132 + 2050


@pytest.mark.parametrize(
    ("supplied", "others", "cause"),
    [
        (NUMBERED, {"samples_per_worker": 80}, "at most 79 each"),
        (NUMBERED, {"workers": 201}, "at most 200"),
        (OWNED, {"samples_per_worker": 3}, "Worker 0 has 3 training rows"),
        (OWNED, {"partition": "sorted"}, "already divided"),
        (Supplied(data=torch.ones(20, 2)), {"partition": "dirichlet"}, "needs labels"),
        (DRAWN, {"samples_per_worker": 10**12}, "GB of memory"),
        (NUMBERED, {"datasets": 10**12}, "GB of memory"),
        (Supplied(draw=lambda rng, worker, count: np.ones((1, 2))), {}, "gave 1 rows"),
    ],
)
def test_impossible_requests_name_their_cause(supplied, others, cause):
    with pytest.raises(InputError, match=cause):
        shards_of(supplied, **others)
