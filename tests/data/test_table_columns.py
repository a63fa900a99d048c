"""Categories, missing cells and ids, in files, across sites and in DataFrames."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import by_worker, from_file, in_processes, load_shards, settings, weighted_rows

import distsgda
from distsgda.data import Supplied, prepare
from distsgda.errors import InputError
from distsgda.report.writing import write_report

RNG = np.random.default_rng(0)
ROWS = 200
TABLE = pd.DataFrame(
    {
        "dose": RNG.normal(5, 2, ROWS),
        "work": RNG.choice(["Farm", "Mine", "Shop"], ROWS, p=[0.2, 0.6, 0.2]),
        "label": np.arange(ROWS) % 4 == 0,
    }
).astype({"label": int})
GAPS = TABLE.assign(
    dose=TABLE.dose.mask(TABLE.index % 7 == 0), work=TABLE.work.mask(TABLE.index % 9 == 0)
)
AUC = {"problem": {"name": "auc"}}


@pytest.fixture
def save(tmp_path):
    def save(table, name="a.csv", **options):
        table.to_csv(tmp_path / name, index=False, **options)
        return str(tmp_path / name)

    return save


def by_hand(rows, train):
    work = rows.work.fillna(train.work.mode()[0])
    flags = [work == name for name in ("Farm", "Mine", "Shop")]
    return np.column_stack([rows.dose.fillna(train.dose.mean()), *flags])


@pytest.mark.parametrize("mark", ["", "?", "NA", "NaN", " n/a"])
def test_cells_are_filled_and_encoded_from_the_training_rows_alone(save, mark):
    source, shards = from_file(save(GAPS, na_rep=mark), normalize="none")
    train, test = GAPS.iloc[shards.origin], GAPS.drop(shards.origin)
    assert len(train) == 160 and train.dose.mean() != pytest.approx(GAPS.dose.mean())
    np.testing.assert_allclose(shards.table.columns[0], by_hand(train, train))
    np.testing.assert_allclose(shards.test.table.columns[0], by_hand(test, train))
    assert source.preprocessing["features"] == ["dose", "work=farm", "work=mine", "work=shop"]
    counts = train.isna().sum()
    assert f"dose ({counts.dose}), work ({counts.work})" in source.preprocessing["notes"]["filled"]


def test_prepare_encodes_new_rows_from_json(save):
    source, shards = from_file(save(GAPS))
    stored, raw = json.loads(json.dumps(source.preprocessing)), GAPS.iloc[shards.origin]
    for rows in (raw.iloc[:, ::-1], raw[["dose", "work"]].values, raw.values[:, :2].tolist()):
        assert torch.equal(prepare(stored, rows), shards.table.columns[0])
    with pytest.raises(InputError, match="holds the text “high”"):
        prepare(stored, [["high", "Farm"]])


def test_a_test_file_may_have_new_categories_and_full_stops(save):
    train = TABLE.assign(label=TABLE.label.map({0: "<=50K", 1: ">50K"}))
    test = train.assign(work="Ship", label=train.label + ".", extra=1)
    data = {"test_path": save(test, "t.csv"), "positive": ">50K", "normalize": "none"}
    features, labels = from_file(save(train), **data)[1].test.table.columns
    assert features.shape == (ROWS, 4) and not features[:, 1:].any()
    assert labels.tolist() == TABLE.label.tolist()


def test_a_category_of_one_row_gets_no_feature_and_is_counted(save):
    table = TABLE.copy()
    table.loc[[0, 1], "work"] = ["Ship", "Circus"]
    source, shards = from_file(save(table), test_fraction=0, normalize="none")
    assert shards.table.columns[0][:3, 1:].sum(1).tolist() == [0, 0, 1]
    assert source.preprocessing["notes"]["rare"].endswith(": work (2)")


def test_rows_without_a_label_are_left_out_and_keep_their_numbers(save):
    table = TABLE.astype(object)
    table.loc[[3, 50], ["dose", "label"]] = ["not measured", None]
    source, shards = from_file(save(table), test_fraction=0, normalize="none")
    assert shards.origin.tolist() == TABLE.index.drop([3, 50]).tolist()
    assert shards.table.columns[0][:, 0].tolist() == TABLE.dose.drop([3, 50]).tolist()
    assert source.preprocessing["notes"]["file"] == "2 rows without a label left out"


SHUFFLED = RNG.permutation(ROWS)
AMOUNTS = RNG.choice(10**6, ROWS, replace=False)


@pytest.mark.parametrize(
    ("name", "values", "why"),
    [
        *[(name, AMOUNTS, "an id") for name in ("id", "rownames", "X", "PatientID", "user_id")],
        ("n", SHUFFLED + 7, "an id"),
        ("n", np.cumsum(RNG.integers(1, 4, ROWS))[SHUFFLED], "an id"),
        ("n", np.cumsum(RNG.integers(40, 90, ROWS)), "an id"),
        ("name", [f"Person {n}" for n in SHUFFLED], "free text or an id"),
        ("seen", [f"2021-03-{n % 9 + 10}" for n in SHUFFLED], "dates"),
        ("remark", "checked", "one value"),
        ("remark", None, "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_columns_that_are_no_features_are_left_out(save, name, values, why):
    source, shards = from_file(save(TABLE.assign(**{name: values})))
    assert by_worker(shards) == by_worker(from_file(save(TABLE))[1])
    assert source.preprocessing["notes"]["left out"] == f"{name} ({why})"


@pytest.mark.parametrize(
    "columns",
    [
        {"income": AMOUNTS},
        {"income": np.sort(AMOUNTS) / 100},
        {"paid": AMOUNTS, "humid": AMOUNTS[::-1]},
        {"weight": RNG.normal(3000, 500, ROWS).round()},
        {"X": RNG.random(ROWS)},
        {"X": AMOUNTS, "Y": AMOUNTS[::-1]},
        {"store_id": SHUFFLED % 5},
    ],
    ids=",".join,
)
def test_measured_amounts_stay(save, columns):
    source, _ = from_file(save(TABLE.assign(**columns)), label="label")
    assert source.preprocessing["features"][4:] == list(columns)


def test_a_column_that_may_be_an_id_or_a_sorted_amount_is_asked_about(save):
    path = save(TABLE.assign(n=np.sort(AMOUNTS)))
    with pytest.raises(InputError, match=r"'n' rises in every row.*data.drop.*data.features"):
        from_file(path)
    assert "n" not in from_file(path, drop="n")[0].preprocessing["features"]
    assert from_file(path, features=["dose", "n"])[0].preprocessing["features"] == ["dose", "n"]


def test_settings_say_what_a_column_is(save):
    table = TABLE.assign(
        id=SHUFFLED, ward=SHUFFLED % 2 + 7, dose=TABLE.dose.mask(SHUFFLED < 9, -99)
    )
    data = {"features": ["id", "ward", "dose"], "categorical": "ward", "missing": -99}
    source, shards = from_file(save(table), normalize="none", **data)
    assert source.preprocessing["features"] == ["id", "ward=7", "ward=8", "dose"]
    assert shards.table.columns[0][:, 3].min() > -9
    assert torch.equal(
        prepare(source.preprocessing, table.iloc[shards.origin]), shards.table.columns[0]
    )


def test_a_mark_among_empty_cells_and_numbers_among_categories(save):
    table = TABLE.assign(
        mark=np.where(SHUFFLED < 50, "x", ""), doors=np.array(["2", "4", "5more"])[SHUFFLED % 3]
    )
    source, shards = from_file(save(table), normalize="none")
    assert source.preprocessing["features"][4:] == ["mark=x", "doors=2", "doors=4", "doors=5more"]
    assert shards.table.columns[0][:, 4].tolist() == (SHUFFLED < 50)[shards.origin].tolist()


@pytest.mark.parametrize(
    "leak", [TABLE.label - RNG.random(ROWS) / 2, TABLE.label.map("v{}".format)]
)
def test_a_column_that_alone_separates_the_classes_is_pointed_out(save, leak):
    notes = from_file(save(TABLE.assign(leak=leak)))[0].preprocessing["notes"]
    assert notes["warning"].startswith("leak alone separates the classes")
    assert (
        "warning"
        not in from_file(save(TABLE.assign(leak=leak)), drop="leak")[0].preprocessing["notes"]
    )


def test_sites_agree_by_aggregates_in_every_layout(save):
    table = GAPS.assign(name=[f"Person {n}" for n in SHUFFLED])
    table.loc[1, "work"] = "Astronaut"
    parts = [table[:80], table[80:130].drop(columns="dose"), table[130:].query("work != 'Farm'")]
    paths = [save(part, f"{i}.csv") for i, part in enumerate(parts)]
    config = settings({"name": "file", "path": paths, "normalize": "none", "test_fraction": 0})
    source, whole = load_shards(config)
    pooled = pd.concat(parts)
    np.testing.assert_allclose(whole.table.columns[0], by_hand(pooled, pooled))

    futures, sent = in_processes(config, [range(1), range(1, 3)])
    sources, shards = zip(*(future.result() for future in futures), strict=True)
    for other in sources:
        assert (other.preprocessing, other.fingerprint) == (
            source.preprocessing,
            source.fingerprint,
        )
    assert by_worker(shards[0]) + by_worker(shards[1]) == by_worker(whole)
    said = "".join(sent).lower()
    assert "mine" in said and "person" not in said and "astronaut" not in said
    assert not any(repr(dose) in said for dose in table.dose.dropna().tolist())


def test_a_dropped_column_is_not_sent(save):
    paths = [save(TABLE[:90], "0.csv"), save(TABLE[90:], "1.csv")]
    config = settings({"name": "file", "path": paths, "drop": "work"}, workers=2)
    futures, sent = in_processes(config, [range(1), range(1, 2)])
    assert [future.result()[0].facts.features for future in futures] == [1, 1]
    assert not any(word in "".join(sent).lower() for word in ('"work"', '"mine"'))


def test_files_without_a_header_must_be_equally_wide(save):
    paths = [save(TABLE.iloc[:, ::-1], "0.csv", header=False)]
    paths.append(save(TABLE[["label", "dose"]], "1.csv", header=False))
    with pytest.raises(InputError, match="have 2 and 1 features"):
        load_shards(settings({"name": "file", "path": paths, "label": 0}))


def test_more_than_two_classes_load_and_partition(save):
    table = TABLE.assign(label=np.array(["cat", "ant", "bee", "ant"])[SHUFFLED % 4])
    data = {"name": "file", "path": save(table), "partition": "sorted", "test_fraction": 0}
    source, shards = load_shards(settings(data, workers=4))
    assert (source.facts.classes, source.facts.positive_rate) == (3, None)
    assert source.description.endswith("3 classes")
    labels, classes = shards.table.columns[1], source.preprocessing["classes"]
    assert [classes[label] for label in labels] == table.label[shards.origin].tolist()
    assert [labels[rows[0]].unique().tolist() for rows in shards.rows] == [[0], [0], [1], [2]]
    with pytest.raises(InputError, match="no classes"):
        load_shards(settings(data | {"label": "dose"}))


def test_a_dataframe_goes_the_way_of_its_file(save):
    table = GAPS.assign(id=SHUFFLED, site=SHUFFLED % 3).astype({"work": "category"})
    for data in ({}, {"site": "site", "partition": "column", "validation_fraction": 0.2}):
        expected, shards = from_file(save(table), **data)
        source, own = load_shards(settings(data, **AUC), Supplied(data=table))
        assert (source.fingerprint, by_worker(own)) == (expected.fingerprint, by_worker(shards))

    parts = [table[:90], table[90:]]
    paths = [save(part, f"{i}.csv") for i, part in enumerate(parts)]
    files = load_shards(settings({"name": "file", "path": paths, "test_path": save(table)}))[1]
    given = Supplied(shards=parts, test_data=table.iloc[:, ::-1])
    _, frames = load_shards(settings({"label": "label"}), given)
    assert by_worker(frames) == by_worker(files)
    assert torch.equal(frames.test.table.columns[0], files.test.table.columns[0])


def test_dataframes_as_shards_are_the_same_in_every_layout():
    config, given = settings(**AUC), Supplied(shards=[GAPS[:90], GAPS[90:].drop(columns="dose")])
    whole = load_shards(config, given)[1]
    a, b = (each.result()[1] for each in in_processes(config, [range(1), range(1, 2)], given)[0])
    assert by_worker(a) + by_worker(b) == by_worker(whole)
    assert weighted_rows(a.test) + weighted_rows(b.test) == weighted_rows(whole.test)


def test_a_pair_of_plain_numbers_changes_only_by_losing_its_id():
    rows, labels = TABLE[["dose"]], torch.tensor(TABLE.label.values)
    plain = load_shards(settings(), Supplied(data=(rows.values, labels)))[0]
    for frame in (rows, rows.assign(id=SHUFFLED), rows.assign(**{"Unnamed: 0": AMOUNTS})):
        assert (
            load_shards(settings(), Supplied(data=(frame, labels)))[0].fingerprint
            == plain.fingerprint
        )


def test_a_pair_is_encoded_from_its_training_rows():
    rows, labels = GAPS[["dose", "work"]].assign(id=SHUFFLED), GAPS.label.map({0: "no", 1: "yes"})
    supplied = Supplied(data=(rows, labels), test_data=(rows.iloc[:20, ::-1], labels[:20]))
    config = settings({"normalize": "none", "validation_fraction": 0.2})
    source, shards = load_shards(config, supplied)
    train = GAPS.iloc[shards.origin]
    np.testing.assert_allclose(shards.table.columns[0], by_hand(train, train))
    np.testing.assert_allclose(shards.test.table.columns[0], by_hand(GAPS[:20], train))
    assert shards.table.columns[1].tolist() == train.label.tolist()
    assert torch.equal(prepare(source.preprocessing, rows[:20]), shards.test.table.columns[0])
    with pytest.raises(InputError, match="Spell the labels alike"):
        load_shards(config, Supplied(data=(rows, labels), test_data=(rows, GAPS.label)))


def test_a_neighbour_has_no_say_in_the_encoding():
    shard = GAPS[["dose", "work"]], GAPS.label
    other = shard[0].copy()
    other.loc[3] = [1000.0, "Ship"]
    plain = load_shards(settings(), Supplied(shards=[shard]))[0]
    source, shards = load_shards(
        settings(), Supplied(shards=[shard], neighbours=[(other, shard[1])])
    )
    assert source.preprocessing == plain.preprocessing and shards.position[0, 0] == 3


@pytest.mark.slow
def test_a_run_says_what_it_did_and_its_result_prepares_rows(save, tmp_path, capsys):
    path, out = save(GAPS.assign(id=SHUFFLED), sep=";"), tmp_path / "run"
    data = {"name": "file", "path": path}
    distsgda.train(data=data, rounds=2, workers=2, perturb="none", out=out)
    result, said = distsgda.load(out), capsys.readouterr().out
    assert not result.metrics.filter(like="stability").dropna().values.any()
    assert result.prepare(GAPS).shape == (ROWS, 4)
    write_report(out)
    notes = result.summary["preprocessing"]["notes"]
    assert list(notes) == ["file", "columns", "encoded", "filled", "left out"]
    for text in notes.values():
        assert text in said and text in (out / "report.html").read_text("utf-8")


def large(path, rows):
    rng = np.random.default_rng(0)
    codes = {"town": rng.integers(0, 30, rows), "street": rng.integers(0, 100_000, rows)}
    table = {name: np.char.add("t", values.astype(str)) for name, values in codes.items()}
    table |= {"dose": rng.random(rows).round(3), "label": rng.integers(0, 2, rows)}
    pd.DataFrame(table).to_csv(path, index=False)
    return path


@pytest.mark.slow
def test_very_many_distinct_values_take_little_memory(tmp_path):
    path = large(tmp_path / "large.csv", 100_000)
    assert "street" in from_file(path)[0].preprocessing["notes"]["left out"]
    tracemalloc.start()
    try:
        source, _ = from_file(path, categorical="street")
        assert source.facts.features == 131 and tracemalloc.get_traced_memory()[1] < 3e8
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_adult_trains_on_all_its_columns(tmp_path):
    folder = Path(os.environ.get("DISTSGDA_DATA", tmp_path), "adult")
    if not folder.exists():
        pytest.skip("needs adult/ in $DISTSGDA_DATA")
    result = distsgda.train(data="adult", out=tmp_path / "run", progress=False)
    assert len(result.summary["preprocessing"]["encoding"]["columns"]) == 14
    assert result.metrics["auc/test"].iloc[-1] >= 0.88
    paths = {"test_path": str(folder / "adult.test"), "label": 14}
    named, files = (
        load_shards(settings({"name": "adult"})),
        from_file(folder / "adult.data", **paths),
    )
    assert torch.equal(named[1].test.table.columns[0], files[1].test.table.columns[0])


def test_prepare_matches_every_kind_of_named_row_by_name():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(50, 9, 60), "bmi": rng.normal(25, 1, 60)})
    result = distsgda.train(data=table.assign(label=np.arange(60) % 2), workers=2, rounds=1)
    row = {"bmi": 24.0, "age": 61.0}
    expected = result.prepare([[61.0, 24.0]])
    for named in (row, [row], pd.Series(row), {name: [cell] for name, cell in row.items()}):
        assert result.prepare(named).tolist() == expected.tolist()
    with pytest.raises(InputError, match="not a path"):
        result.prepare("rows.csv")
