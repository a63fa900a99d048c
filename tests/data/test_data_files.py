import bz2
import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import by_worker, from_file, in_processes, load_shards, settings, weighted_rows

from distsgda.data import prepare
from distsgda.errors import InputError

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.integers(20, 80, 60),
        "dose": RNG.normal(1000, 3, 60),
        "constant": 0.1,
        "label": np.where(np.arange(60) % 4 == 0, "yes", "no"),
    }
)
CSV = TABLE.to_csv(index=False, lineterminator="\n")
LIBSVM = "".join(f"{2 + 2 * (row % 2)} 1:{row + 1} 3:0.5\n" for row in range(20))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


def with_cell(value, column="dose"):
    table = TABLE.astype(object)
    table.loc[4, column] = value
    return table.to_csv(index=False)


def test_a_table_is_split_by_label_and_standardised_on_its_training_rows(write):
    source, shards = from_file(write("a.csv", CSV))
    features, labels = shards.table.columns
    raw = TABLE.iloc[shards.origin]
    assert len(raw) == 48 and shards.test.table.columns[1].sum() == 3
    assert labels.tolist() == (raw.label == "yes").tolist()
    varying = raw[["age", "dose"]]
    np.testing.assert_allclose(features[:, :2], (varying - varying.mean()) / varying.std(ddof=0))
    assert features[:, 2].abs().max() < 1e-12
    assert source.description == "a.csv: 48 rows × 3 features, 25.0% positive ('yes')"

    stored = json.loads(json.dumps(source.preprocessing))
    assert torch.equal(prepare(stored, raw.iloc[:, ::-1]), features)
    with pytest.raises(InputError, match="lack the column 'age'"):
        prepare(stored, raw.drop(columns="age"))


def test_decimals_are_read_to_the_last_digit(write):
    _, shards = from_file(write("a.csv", CSV), normalize="none")
    assert shards.table.columns[0][:, 1].tolist() == TABLE.dose[shards.origin].tolist()


@pytest.mark.parametrize(
    ("name", "content", "mend"),
    [
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n"), {}),
        ("a.csv", CSV.replace("\n", "\n\n  \n,,,\n", 3), {}),
        ("a.csv", CSV.replace(",", " , ").replace("yes", "YES", 2), {}),
        ("a.csv", CSV.replace("\n", ",\n"), {}),
        ("a.csv", TABLE.to_csv(), {}),
        ("a.tsv", CSV.replace(",", "\t"), {}),
        ("a.csv.gz", gzip.compress(CSV.encode()), {}),
        ("a.csv.bz2", bz2.compress(CSV.encode()), {}),
        ("a.parquet", TABLE.astype({"label": "category"}).to_parquet(), {}),
        ("a.parquet", TABLE.set_index(pd.Index(RNG.permutation(60), name="id")).to_parquet(), {}),
        ("a.csv", CSV.replace(",", ";"), {"delimiter": "semicolon"}),
        ("a.csv", CSV.replace(",", ";").replace(".", ","),
         {"delimiter": "semicolon", "decimal": "comma"}),
        ("a.csv", "Trial export\n\n" + CSV, {"skip_rows": 2}),
        ("a.csv", "Trial export,,,\n" + CSV, {"skip_rows": 1}),
        ("a.csv", CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", CSV.replace("age", "âge").encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", TABLE.to_csv(index_label="id"), {"drop": "id"}),
        ("a.csv", TABLE.assign(note="x").to_csv(index=False), {"drop": ["note"]}),
        ("a.txt", CSV, {"format": "csv"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) or len(value) > 20 else str(value),
)  # fmt: skip
def test_a_resaved_table_gives_the_clean_result_with_or_without_settings(
    write, name, content, mend
):
    clean, path = from_file(write("clean.csv", CSV))[1], write(name, content)
    assert by_worker(from_file(path, **mend)[1]) == by_worker(clean)
    assert by_worker(from_file(path)[1]) == by_worker(clean)


@pytest.mark.parametrize(
    ("name", "content", "data", "cause"),
    [
        ("a.csv", with_cell("inf"), {}, "row 5: the column 'dose' holds the text “inf”"),
        ("a.csv", with_cell("high"), {}, "row 5: the column 'dose' holds the text “high”"),
        ("a.csv", with_cell("1,5"), {}, "row 5: the column 'dose' holds the text “1,5”"),
        ("a.csv", CSV.replace("yes", "").replace("no", "?"), {}, "'label' of .* is empty"),
        ("a.csv", with_cell("maybe", "label"), {}, "take 3 values"),
        ("a.csv", CSV.replace("yes", "no"), {}, "needs two classes"),
        ("a.csv", CSV, {"positive": "sick"}, "they are “no”, “yes”"),
        ("a.csv", CSV, {"drop": "weight"}, "no column 'weight'"),
        ("a.csv", CSV, {"partition": "column"}, "data.site"),
        ("a.csv", CSV, {"form": "images"}, "needs images"),
        ("a.csv", CSV, {"test_fraction": 0.017}, "test rows .* one class only"),
        ("a.csv", CSV, {"max_gb": 1e-6}, "needs about .* GB"),
        ("a.csv", CSV, {"drop": ["age", "dose", "constant"]}, "No column .* is left"),
        ("a.csv", CSV.replace("\n", "\nx,2\n", 3), {}, "“x,2” has 2 fields"),
        ("a.csv", with_cell("x").replace(",x,", ',"1,'), {}, "has 2 fields"),
        ("a.xlsx", CSV, {}, "file is whole"),
        ("a.arff", CSV, {}, "file is whole"),
        ("a.json", "[1, 2]", {}, "not in LEAF's layout"),
        ("a.csv", CSV + "1,2\n", {}, "“1,2” has 2 fields"),
        ("a.csv", "a,label\n", {}, "no rows"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-30], {}, "file is whole"),
        ("a.parquet", CSV, {}, "file is whole"),
        ("a.npz", CSV, {}, "file is whole"),
        ("a", LIBSVM + "2 1:x\n", {}, "line 21: “2 1:x”"),
        ("a", LIBSVM + "2 3:1 1:1\n", {}, "line 21"),
        ("a", LIBSVM + "2 99999999999:1\n", {}, "line 21"),
        ("a", LIBSVM + "2 2:nan\n", {}, "row 21: feature 2 is missing"),
        ("a", LIBSVM + "2 2000000000:1\n", {"max_gb": 8}, "2,000,000,000 features"),
        ("a", LIBSVM, {"group": "id"}, "read as libsvm"),
        ("a", "", {}, "no rows"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) or len(value) > 40 else str(value),
)
def test_a_bad_file_names_its_cause(write, name, content, data, cause):
    with pytest.raises(InputError, match=cause):
        from_file(write(name, content), **data)


def test_a_path_that_would_be_ignored_or_is_missing_is_refused(tmp_path):
    with pytest.raises(InputError, match="Add data=file"):
        load_shards(settings({"path": "a.csv"}))
    with pytest.raises(InputError, match="does not exist"):
        from_file(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("no", "yes", "positive"),
    [(0, 1, None), (-1, "+1", None), (9, 10, None), ("false", "True", None), (4, 2, 2.0),
     ("well", "ill", "Ill"), ("False", "True", True)],
)  # fmt: skip
def test_any_two_labels_work(write, no, yes, positive):
    text = CSV.replace(",no", f",{no}").replace(",yes", f",{yes}")
    source, shards = from_file(write("a.csv", text), positive=positive)
    assert shards.table.columns[1].tolist() == (shards.origin % 4 == 0).tolist()
    assert source.facts.positive_rate == 0.25


@pytest.mark.parametrize(
    ("test", "width", "first"), [("2 5:1\n4\n", 5, [1, 0, 0.5]), ("2 0:1\n4", 4, [0, 1, 0, 0.5])]
)
def test_libsvm_files_share_their_base_and_width(write, test, width, first):
    path = write("a.bz2", bz2.compress(("\ufeff# note\r\n" + LIBSVM).encode()))
    source, shards = from_file(path, test_path=write("a.t", test), normalize="none")
    assert source.facts.features == shards.test.table.columns[0].shape[1] == width
    assert shards.table.columns[0][0, : len(first)].tolist() == first
    assert shards.table.columns[1][:2].tolist() == shards.test.table.columns[1].tolist() == [0, 1]


def test_wide_libsvm_rows_stay_sparse_and_empty_ones_stay_zero(write):
    text = "".join(f"{row % 2} {row + 1}:3 1000000:4\n" for row in range(99)) + "1\n"
    source, shards = from_file(write("a", text), test_fraction=0)
    assert source.facts.sparse and shards.test is None
    sums = shards.table.take(torch.arange(100))[0] @ torch.ones(10**6, dtype=torch.float64)
    assert sums.tolist() == pytest.approx([1.4] * 99 + [0])


def test_a_test_table_is_matched_by_column_name(write):
    path, turned = write("a.csv", CSV), TABLE.iloc[:, ::-1]
    _, shards = from_file(path, test_path=write("b.csv", turned.to_csv(index=False)))
    assert torch.equal(shards.test.table.columns[0], shards.table.columns[0])
    with pytest.raises(InputError, match="lacks the column 'age'"):
        from_file(path, test_path=write("c.csv", turned.drop(columns="age").to_csv()))
    with pytest.raises(InputError, match="labels “no”, “y”, and the training rows “no”, “yes”"):
        from_file(path, test_path=write("d.csv", CSV.replace("yes", "y")))


def test_npz_holds_rows_or_images_and_is_never_unpickled(tmp_path):
    path, pixels = tmp_path / "a.npz", RNG.integers(0, 256, (20, 2, 3), np.uint8)
    np.savez(path, X=pixels, y=np.arange(20) % 3)
    source, shards = from_file(path, form="images")
    assert source.facts.image_shape == (2, 3)
    np.testing.assert_allclose(
        shards.table.columns[0], pixels.reshape(20, 6)[shards.origin] / 127.5 - 1
    )
    np.savez(path, X=TABLE[["age", "dose"]].to_numpy(), y=TABLE.label.to_numpy(str))
    assert from_file(path)[0].facts.positive_rate == 0.25
    np.savez(path, X=pixels, y=np.array([{}] * 20))
    with pytest.raises(InputError, match="allow_pickle"):
        from_file(path)


def test_groups_never_straddle_the_split(write):
    patients = RNG.integers(0, 20, 60)
    path = write("a.csv", TABLE.assign(patient=patients).to_csv(index=False))
    source, shards = from_file(path, workers=1, group="patient")
    assert source.preprocessing["features"] == ["age", "dose", "constant"]
    tested = np.delete(patients, shards.origin)
    assert len(tested) == shards.test.table.count > 0
    assert not set(tested) & set(patients[shards.origin])
    with pytest.raises(InputError, match="has rows in"):
        from_file(path, group="patient", test_path=path)


def test_each_site_is_a_worker_and_weighs_the_same_in_the_test_rows(write):
    sites = RNG.permutation(np.repeat([10, 2, 7], [10, 20, 30]))
    path = write("a.csv", TABLE.assign(site=sites, copy=sites).to_csv(index=False))
    data = {"partition": "column", "site": "site", "normalize": "none"}
    source, shards = from_file(path, **data)
    assert "site" not in source.preprocessing["features"]
    for worker, site in enumerate([2, 7, 10]):
        own = np.append(shards.rows[worker], shards.replacement[worker])
        assert set(sites[shards.origin[own]]) == {site}
        weight = sum(w for row, _, w in weighted_rows(shards.test) if row[-1] == site)
        assert weight == pytest.approx(1 / 3)
    with pytest.raises(InputError, match="has 3 values"):
        from_file(path, workers=2, **data)


@pytest.fixture
def site_files(write):
    """Three sites of unequal size. The last has one class only."""
    parts = {0: TABLE[:11], 1: TABLE[11:40].iloc[:, ::-1], 2: TABLE[40:].query("label == 'no'")}
    return [write(f"site{w}.csv", part.to_csv(index=False)) for w, part in parts.items()]


@pytest.mark.parametrize("shared_test", [False, True])
def test_one_file_a_worker_is_the_same_in_every_layout(site_files, write, shared_test):
    data = {"name": "file", "path": site_files[0].replace("0.csv", "*.csv")}
    config = settings(data | {"test_path": write("t.csv", CSV) if shared_test else None})
    source, whole = load_shards(config)
    assert source.private and config.workers == 3
    assert whole.table.columns[0].mean(0).abs().max() < 1e-12

    futures, sent = in_processes(config, [range(1), range(1), range(1, 3), range(1, 3)])
    sources, parts = zip(*(future.result() for future in futures), strict=True)
    for other in sources:
        assert (other.facts, other.fingerprint) == (source.facts, source.fingerprint)
    assert by_worker(parts[0]) + by_worker(parts[3]) == by_worker(whole)
    assert weighted_rows(parts[1].test) + weighted_rows(parts[2].test) == weighted_rows(whole.test)
    assert whole.test.weights[0].sum() == pytest.approx(1)
    assert not any(repr(dose) in message for dose in TABLE.dose.tolist() for message in sent)


@pytest.mark.parametrize(
    "broken", [with_cell("Smith"), with_cell("Smith", "label")], ids=["feature", "label"]
)
def test_a_bad_private_file_stops_everyone_and_its_content_stays(site_files, write, broken):
    write("site1.csv", broken)
    pattern = site_files[0].replace("0.csv", "{worker}.csv")
    config = settings({"name": "file", "path": pattern}, workers=3, problem={"name": "auc"})
    futures, sent = in_processes(config, [range(w, w + 1) for w in range(3)])
    errors = [future.exception() for future in futures]
    assert all(isinstance(error, InputError) and "site1.csv" in str(error) for error in errors)
    assert ["smith" in str(error).lower() for error in errors] == [False, True, False]
    assert "smith" not in "".join(sent).lower()
