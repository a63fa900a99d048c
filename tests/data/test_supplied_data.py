import random

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from data_helpers import by_worker, load_shards, settings
from torch.utils.data import ChainDataset, Dataset, Subset, TensorDataset

from distsgda.data import Supplied, prepare
from distsgda.data.rows import SparseColumn
from distsgda.errors import InputError

X = torch.from_numpy(np.random.default_rng(0).normal(3, 2, (30, 4)))
Y = torch.where(torch.arange(30) < 10, 4, 2)


class Jittered(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return {"x": torch.rand(2) + np.random.rand() + random.random(), "row": row}


def test_batches_keep_their_form_and_floats_take_the_dtype():
    data = {"image": X.numpy().reshape(30, 2, 2), "pair": (Y, X[:, 0].bfloat16())}
    _, shards = load_shards(settings(dtype="float32"), Supplied(data=data))
    batch, origin = shards.table.columns, shards.origin
    assert torch.equal(batch["image"], X[origin].reshape(-1, 2, 2).float())
    assert torch.equal(batch["pair"][0], Y[origin])
    assert [member.dtype for member in batch["pair"]] == [torch.int64, torch.float32]


def test_a_pair_gives_facts_and_stays_as_it_is():
    source, shards = load_shards(settings(), Supplied(data=(X, Y), test_data=(2 * X, Y)))
    facts = source.facts
    assert (facts.features, facts.positive_label, facts.positive_rate) == (4, 4.0, 1 / 3)
    assert facts.largest_row_norm == pytest.approx(2 * X.norm(dim=1).max().item())
    assert torch.equal(shards.table.columns[0], X[shards.origin])
    assert (
        load_shards(settings({"positive": 2}), Supplied(data=(X, Y)))[0].facts.positive_rate
        == 2 / 3
    )


def test_standardisation_is_fitted_on_training_rows_and_leaves_the_input_alone():
    given = X.clone()
    supplied = Supplied(data=(given, Y), test_data=(X + 5, Y))
    source, shards = load_shards(settings({"normalize": "standard"}), supplied)
    tested = shards.test.table.columns[0]
    torch.testing.assert_close(tested, (X + 5 - X.mean(0)) / X.std(0, correction=0))
    assert torch.equal(prepare(source.preprocessing, X + 5), tested)
    assert source.facts.largest_row_norm == pytest.approx(tested.norm(dim=1).max().item())
    shards.table.columns[0].zero_()
    assert torch.equal(given, X)


def test_a_dataset_gives_what_its_tensors_give():
    plain = load_shards(settings(), Supplied(data=(X, Y)))
    for dataset in (TensorDataset(X, Y), Subset(TensorDataset(X, Y), range(30))):
        source, shards = load_shards(settings(), Supplied(data=dataset))
        assert (source.facts, source.fingerprint) == (plain[0].facts, plain[0].fingerprint)
        assert by_worker(shards) == by_worker(plain[1])


def test_a_random_dataset_is_the_same_in_every_layout_and_leaves_global_state():
    def next_draws(action):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        action()
        return random.random(), np.random.rand(), torch.rand(1).item()

    def shards(held=None):
        return load_shards(settings(workers=3), Supplied(data=Jittered()), held)[1]

    assert next_draws(shards) == next_draws(lambda: None)
    assert by_worker(shards(range(2, 3))) == by_worker(shards())[2:]
    assert len(shards().table.columns["x"].unique()) == 24


@pytest.mark.parametrize("normalize", [None, "l2"])
def test_sparse_and_dense_rows_score_alike(normalize):
    matrix = scipy.sparse.coo_matrix((X * (X > 4)).numpy())
    weights = torch.arange(4.0, dtype=torch.float64)
    (_, dense), (source, sparse) = (
        load_shards(
            settings({"sparse": setting, "normalize": normalize}), Supplied(data=(matrix, Y))
        )
        for setting in (None, True)
    )
    assert isinstance(sparse.table.columns[0], SparseColumn) and source.facts.sparse
    expected = dense.table.columns[0] @ weights
    torch.testing.assert_close(sparse.table.take(torch.arange(30))[0] @ weights, expected)
    torch.testing.assert_close(prepare(source.preprocessing, matrix) @ weights, expected)
    assert np.array_equal(sparse.differs, dense.differs)


def test_explicit_neighbours_are_used_as_given():
    changed = X[:5].clone()
    changed[3] = 9
    supplied = Supplied(shards=[X[:5], X[5:8]], neighbours=[changed, X[5:8]])
    _, shards = load_shards(settings(), supplied)
    table = shards.table.columns
    assert torch.equal(table[shards.rows[0, 0]], X[:5])
    assert shards.position[0, 0] == 3 and (table[shards.replacement[0, 0]] == 9).all()
    assert shards.perturbed[:, 0].tolist() == shards.differs[:, 0].tolist() == [True, False]
    assert not load_shards(settings(perturb="none"), supplied)[1].differs.any()


@pytest.mark.parametrize("perturb", ["all", "single", "extreme", "none"])
@pytest.mark.parametrize(
    "given", [{"shards": [X[:5], X[5:8]]}, {"data": X}], ids=["shards", "data"]
)
def test_turning_the_shadow_off_leaves_the_shards_as_they_are(given, perturb):
    watched, alone = (
        load_shards(settings(perturb=perturb, shadow=shadow), Supplied(**given))
        for shadow in ("inline", "off")
    )
    assert watched[0].fingerprint == alone[0].fingerprint
    assert by_worker(watched[1]) == by_worker(alone[1])


def test_shards_are_whole_without_a_replacement_which_is_other_data():
    no_twin = {"perturb": "none"}
    supplied = Supplied(shards=[X[:5], X[5:6]])
    source, shards = load_shards(settings(**no_twin), supplied)
    assert shards.sizes[:, 0].tolist() == [5, 1] and not shards.differs.any()
    supplied = Supplied(shards=[X[:5], X[5:8]])
    whole, held_back = (load_shards(settings(**s), supplied)[0].fingerprint for s in (no_twin, {}))
    assert whole != held_back != source.fingerprint


FRAME = pd.DataFrame(X.numpy(), columns=["age", "dose", "mass", "size"])
TURNED = FRAME[["mass", "age", "size", "dose"]]


def test_dataframes_are_matched_by_column_name():
    def given(later):
        first, second = (FRAME[:15], Y[:15]), (later[15:], Y[15:])
        neighbours = [(later[:15], Y[:15]), second]
        return Supplied(test_data=(later, Y), shards=[first, second], neighbours=neighbours)

    (plain, _), (source, shards) = (
        load_shards(settings(), given(later)) for later in (FRAME, TURNED)
    )
    assert source.fingerprint == plain.fingerprint
    for rows in (TURNED, TURNED.assign(note="x"), pd.DataFrame(X.numpy()), X):
        assert torch.equal(prepare(source.preprocessing, rows), X)
    assert torch.equal(shards.test.table.columns[0], X)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [("age dose mass height", "lack the column 'size'"), ("size age dose mass age", "repeats")],
)
def test_dataframes_that_cannot_be_matched_are_refused(columns, cause):
    other = pd.DataFrame(1.0, range(30), columns.split())
    with pytest.raises(InputError, match=cause):
        load_shards(settings(), Supplied(data=FRAME, test_data=other))


CLASSES = np.arange(300) % 10


def with_labels(train, test):
    pairs = ((np.ones((len(labels), 2)), labels) for labels in (train, test))
    return load_shards(settings(), Supplied(*pairs))[1]


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (CLASSES % 2, CLASSES % 2 + 1, "labels “1”, “2”, and the training rows “0”, “1”"),
        (CLASSES % 2, CLASSES % 2 * 2.0 - 1, "labels “-1”, “1”, and the training rows “0”, “1”"),
        (CLASSES % 2 == 1, CLASSES % 2 + 1, "labels “1”, “2”, and the training rows “0”, “1”"),
        (CLASSES % 2, CLASSES % 2 + 0.5, "labels “0.5”, “1.5”, and the training rows “0”, “1”"),
        (CLASSES, CLASSES + 1, "labels “10”, “1”, .* training rows “0”, “1”"),
    ],
)
def test_test_labels_in_another_coding_are_refused(train, test, cause):
    with pytest.raises(InputError, match=cause):
        with_labels(train, test)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (CLASSES % 2, CLASSES % 2 == 1),
        (CLASSES % 2 * 1.0, CLASSES % 2),
        (np.append(CLASSES, 10), np.append(CLASSES, 11)),
        (CLASSES, CLASSES[CLASSES < 5]),
        (X[:, 0].numpy(), X[:, 1].numpy()),
        tuple(np.random.default_rng(0).poisson(50, (2, 300))),
    ],
    ids=["booleans", "integers", "rare classes", "fewer classes", "regression", "counts"],
)
def test_test_labels_may_differ_in_spelling_or_by_chance(train, test):
    shards = with_labels(train, test)
    assert shards.test.table.columns[1].dtype == shards.table.columns[1].dtype
    assert np.array_equal(shards.test.table.columns[1], test)


def test_the_fingerprint_follows_the_content():
    edited = X.clone()
    edited[17, 2] += 1e-12
    given = [{"data": X}, {"data": edited}, {"data": X, "test_data": X}, {"shards": X.split(15)}]
    assert len({load_shards(settings(), Supplied(**g))[0].fingerprint for g in given}) == len(given)
    same = (
        load_shards(settings(), Supplied(data=x))[0].fingerprint for x in (X, np.asfortranarray(X))
    )
    assert len(set(same)) == 1


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"data": torch.where(torch.arange(30)[:, None] == 7, torch.nan, X)}, "Row 7 of"),
        ({"data": X, "test_data": X * 1e39}, "test_data .* too large for float32"),
        ({"data": (X, Y[:-1])}, "29 and 30 rows"),
        ({"data": X[:0]}, "no rows"),
        ({"data": (X, np.array(["a"] * 30))}, "not real numbers"),
        ({"data": X.tolist()}, "member without rows"),
        ({"data": ChainDataset([])}, "without random access"),
        ({"data": Subset([torch.ones(2), torch.ones(3)], [0, 1])}, "differ in shape"),
        ({"data": X, "test_data": X[:, :3]}, r"float\[3\].*float\[4\]"),
        ({"data": X, "shards": [X]}, "not both"),
        ({"data": X, "neighbours": [X]}, "needs shards"),
        ({"test_data": X}, "needs data"),
        ({"shards": [X], "neighbours": [X.flip(0)]}, "differs in 30 rows"),
        ({"shards": [X], "neighbours": [X[1:]]}, "has 29 rows"),
        ({"shards": [X, X[:1]]}, "Worker 1 has 1"),
    ],
)
def test_unusable_objects_name_their_cause(given, cause):
    with pytest.raises(InputError, match=cause):
        load_shards(settings(dtype="float32"), Supplied(**given))
