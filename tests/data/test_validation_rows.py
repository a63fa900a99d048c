import numpy as np
import pandas as pd
import pytest
from data_helpers import from_file, in_processes, load_shards, settings, weighted_rows

from distsgda.data import Supplied
from distsgda.errors import InputError

IDS = np.arange(200)
X, Y = np.stack([IDS * 7 % 200, IDS % 3], 1).astype(float), (IDS % 4 == 0).astype(int)
QUARTER = {"validation_fraction": 0.25}


def ids(sample):
    return set(sample.table.columns[0][:, 0].tolist())


def write(path, rows=slice(None)):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": Y, "patient": X[:, 0] // 5})
    frame[rows].to_csv(path, index=False)
    return path


def test_a_file_keeps_its_test_rows_and_its_groups_apart(tmp_path):
    options = {"group": "patient", "normalize": "none", "features": ["a", "b"]}
    before, plain = from_file(write(tmp_path / "a.csv"), **options)
    source, shards = from_file(tmp_path / "a.csv", **options | QUARTER)
    assert plain.validation is None and source.fingerprint != before.fingerprint
    assert ids(shards.test) == ids(plain.test)
    groups = [{a // 5 for a in ids(part)} for part in (shards, shards.test, shards.validation)]
    assert [*map(len, groups)] == [24, 8, 8] and len(set.union(*groups)) == 40
    assert len(set(shards.validation.clusters)) == 8


def test_one_file_a_worker_validates_on_its_own_rows_in_any_layout(tmp_path):
    write(tmp_path / "0.csv", slice(80)), write(tmp_path / "1.csv", slice(80, None))
    config = settings({"name": "file", "path": str(tmp_path / "*.csv")} | QUARTER, workers=2)
    source, shards = load_shards(config)
    apart = [each.result() for each in in_processes(config, [range(1), range(1, 2)])[0]]
    assert {each.fingerprint for each, _ in apart} == {source.fingerprint}
    rows = [row for _, each in apart for row in weighted_rows(each.validation)]
    assert rows == weighted_rows(shards.validation)
    assert shards.validation.counts.tolist() == [16, 24]
    assert shards.validation.weights[0][:16].sum() == pytest.approx(0.5)


@pytest.mark.parametrize(
    "given", [{"data": (X, Y)}, {"shards": [(X[:80], Y[:80]), (X[80:], Y[80:])]}]
)
def test_supplied_rows_are_split_by_label_and_never_held(given):
    _, shards = load_shards(settings(QUARTER, perturb="extreme"), Supplied(**given))
    assert len(ids(shards.validation)) == 50 and not ids(shards.validation) & ids(shards)
    assert shards.validation.table.columns[1].sum() in (12, 13)
    first = X[shards.origin[shards.rows[0, 0]], 0]
    assert shards.table.columns[0][shards.rows[0, 0], 0].tolist() == first.tolist()


def test_validation_data_counts_in_the_identity_and_not_in_the_normalisation():
    def loaded(**given):
        return load_shards(settings({"normalize": "standard"}), Supplied(data=(X, Y), **given))

    (plain, _), (source, shards) = loaded(), loaded(validation_data=(X + 500, Y))
    assert (source.preprocessing, source.facts) == (plain.preprocessing, plain.facts)
    assert np.allclose(shards.validation.table.columns[0], (X + 500 - X.mean(0)) / X.std(0))
    others = loaded(validation_data=(X, Y)), loaded(test_data=(X + 500, Y))
    assert len({plain.fingerprint, source.fingerprint, *(s.fingerprint for s, _ in others)}) == 4


def test_named_sets_and_drawn_rows_have_validation_rows_too():
    _, digits = load_shards(settings(QUARTER))
    assert digits.validation.table.count == pytest.approx(1797 * 0.8 / 4, abs=1)
    supplied = Supplied(draw=lambda rng, worker, count: (rng.random((count, 1)), np.ones(count)))
    (_, plain), (_, shards) = (load_shards(settings(data), supplied) for data in ({}, QUARTER))
    assert (ids(shards), ids(shards.test)) == (ids(plain), ids(plain.test))
    assert len(ids(shards.validation) - ids(shards) - ids(shards.test)) == 2048


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        ({}, {"validation_data": X}, "needs data or shards"),
        (QUARTER, {"data": X, "validation_data": X}, "not both"),
        (QUARTER, {"shards": [X], "neighbours": [X]}, "shards are used whole"),
        ({"validation_fraction": 1e-9}, {"data": X}, "sets no row aside"),
        ({"validation_fraction": 1e-9}, {}, "sets no row aside"),
        ({}, {"data": X, "validation_data": X[:, :1]}, "A row of validation_data has the form"),
    ],
)
def test_validation_rows_that_cannot_be_used_are_refused(data, given, message):
    with pytest.raises(InputError, match=message):
        load_shards(settings(data), Supplied(**given))
