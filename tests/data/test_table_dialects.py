"""A table gives the same rows however it was saved, and each message's advice works."""

import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from data_helpers import by_worker, from_file, load_shards, settings

from distsgda.errors import InputError

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.integers(20, 80, 60),
        "dose": RNG.normal(0, 3, 60).round(2),
        "income": RNG.integers(500, 90_000, 60),
        "town": RNG.choice(["Köln", "New Town", "Bern"], 60),
        "outcome": np.where(np.arange(60) % 3 == 0, "yes", "no"),
    }
)


def csv(table=TABLE, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def spelled(column, spelling):
    return TABLE.assign(**{column: TABLE[column].map(spelling)})


def workbook(**sheets):
    file = io.BytesIO()
    with pd.ExcelWriter(file) as writer:
        for name, (table, start) in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False, startrow=start, startcol=start)
    return file.getvalue()


CSV, BODY = csv(), csv(header=False)
GERMAN = {"sep": ";", "decimal": ","}
ARFF = (
    "% A comment\n@relation t\n@attribute age integer\n@attribute dose real\n"
    "@attribute income numeric\n@attribute town {Köln,'New Town',Bern}\n"
    "@attribute seen date 'yyyy-MM-dd'\n@attribute outcome {yes,no}\n@data\n"
) + csv(TABLE.assign(seen="2020-01-01").iloc[:, [0, 1, 2, 3, 5, 4]], header=False)
ARFF = ARFF.replace(",New Town,", ",'New Town',")
POINTED = spelled("income", lambda n: f"{n:,}".replace(",", "."))
SAVED = {
    "semicolons.csv": csv(sep=";"),
    "decimal commas.csv": csv(**GERMAN),
    "thousands.csv": csv(spelled("income", "{:,}".format)),
    "points for thousands.csv": csv(POINTED, **GERMAN),
    "spaces for thousands.csv": csv(spelled("income", lambda n: f"{n:,}".replace(",", "\xa0"))),
    "currency.csv": csv(spelled("income", "${:,.2f}".format)),
    "brackets.csv": csv(spelled("dose", lambda n: f"({-n})" if n < 0 else n)),
    "minus signs.csv": CSV.replace("-", "−"),
    "sep line.csv": "sep=|\n" + csv(sep="|"),
    "title.csv": "Trial results, final\n\n" + CSV,
    "padded title.csv": "Exported,2021,,,\n,,,,\n" + CSV,
    "comments.csv": "# One\n# Two, three\n" + CSV.replace("no\n", "no\n# Checked\n", 1),
    "names above.csv": "X1,X2,X3,X4,Y\n" + CSV,
    "units below.csv": CSV.replace("\n", "\nyears,mg,EUR,,\n", 1),
    "comma after the header.csv": CSV.replace("\n", ",\n", 1),
    "commas after the rows.csv": CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "repeated names.csv": CSV.replace("dose", "age"),
    "totals.csv": CSV + "Insgesamt,3.5,900000,,20\n",
    "notes.csv": CSV + "\nSource: invented, all of it\nChecked,,,,\n",
    "tabs.txt": csv(sep="\t"),
    "table.data.gz": gzip.compress(CSV.encode()),
    "aligned.txt": spelled("town", '"{}"'.format).to_string(index=False),
    "row names.txt": csv(sep=" ", index=True, index_label=False),
    "spaces before quotes.csv": csv(quoting=1).replace('","', '", "'),
    "full stops.csv": CSV.replace("Bern,", "Bern.,", 3),
    "old mac.csv": CSV.replace("\n", "\r"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": csv(sep="\t").encode("utf-16"),
    "sheet.xlsx": workbook(About=(pd.DataFrame({"note": ["a"]}), 0), Data=(TABLE, 2)),
    "weka.arff": ARFF,
    "typed.parquet": TABLE.astype({"town": "category"}).to_parquet(),
}  # fmt: skip


@pytest.fixture
def read(tmp_path):
    def read(name, content, **data):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return from_file(tmp_path / name, **{"label": "outcome"} | data)

    return read


@pytest.fixture
def clean(read):
    return by_worker(read("clean.csv", CSV)[1])


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_table_needs_only_its_label(read, clean, name):
    assert by_worker(read(name, SAVED[name])[1]) == clean


@pytest.mark.parametrize(
    ("content", "label"),
    [
        (SAVED["names above.csv"], "Y"),
        (CSV.replace("\n", "\nX1,X2,X3,X4,Y\n", 1), "Y"),
        (BODY, 4),
        ("|1x3 Held out\n" + BODY.replace(",", ", "), 4),
        (csv(header=False, **GERMAN), 4),
        ("0,1,2,3,4\n" + BODY, 4),
        ("400,410,420,430,outcome\n" + BODY, "outcome"),
        ("2019,2020,2021,2022,2023\n" + BODY, 2023),
    ],
    ids=lambda value: str(value)[:16],
)
def test_the_label_goes_by_either_header_row_or_by_its_place(read, clean, content, label):
    assert by_worker(read("a.data", content, label=label)[1]) == clean


@pytest.mark.parametrize("header", [True, False])
def test_a_table_of_text_alone_keeps_its_first_row(read, header):
    votes = pd.DataFrame(RNG.choice(["y", "n"], (40, 3)), columns=["a", "b", "party"])
    label = "party" if header else 2
    source, _ = read("a.data", csv(votes, header=header), label=label, test_fraction=0)
    assert source.description.startswith("a.data: 40 rows × 4 features")


def test_what_was_left_out_around_the_data_is_said(read):
    source, _ = read("a.csv", "A title\n" + csv(**GERMAN) + "Total;1;2;;3\nA source\n")
    assert source.preprocessing["notes"]["file"] == (
        "semicolons between fields, 1 line above the data left out, "
        "2 lines below the data left out, decimal commas"
    )


UNCLEAR = csv(spelled("income", lambda n: f"{n + 1000:,}").drop(columns="dose"), sep=";")
MIXED = csv(POINTED.assign(age=TABLE.age.map("{},0".format)), sep=";")
STRAY = CSV.replace(f"\n{TABLE.age[0]},", "\nold,", 1)
RUSSIAN = CSV.replace("outcome", "исход").replace("ö", "o").encode("cp1251")
JAPANESE = CSV.replace("Köln", "東京、").encode("shift_jis")
TWO_SHEETS = workbook(Old=(TABLE[:30], 0), New=(TABLE, 0))
NESTED = TABLE.assign(visits=[[1, 2]] * 60).to_parquet()
FIRST = [*TABLE.iloc[0, :3]]


@pytest.mark.parametrize(
    ("name", "content", "given", "advice", "first"),
    [
        ("a.csv", UNCLEAR, {}, {"decimal": "point"}, [FIRST[0], FIRST[2] + 1000]),
        ("a.csv", UNCLEAR, {}, {"decimal": "comma"}, [FIRST[0], FIRST[2] / 1000 + 1]),
        ("a.csv", CSV, {"decimal": "comma"}, {"decimal": None}, FIRST),
        ("a.csv", STRAY, {}, {"missing": "old"}, [TABLE.age[1:].mean()]),
        ("a.csv", STRAY, {}, {"drop": "age"}, FIRST[1:]),
        ("a.csv", STRAY, {}, {"categorical": "age"}, [0, 0]),
        ("a.csv", CSV, {"label": None}, {"label": "outcome"}, FIRST),
        ("a.csv", CSV, {"label": "town"}, {"positive": "bern"}, FIRST),
        ("a.csv", CSV, {"delimiter": "tab"}, {"delimiter": "comma"}, FIRST),
        ("a.csv", CSV, {"header": False}, {"header": True}, FIRST),
        ("a.csv", "a,b,c,d,e\n1,2,3,4,5\n" + CSV, {}, {"skip_rows": 2}, FIRST),
        ("a.csv", CSV.replace("dose", "dose, mg"), {}, {"header": False, "label": 4}, FIRST),
        ("a.csv", RUSSIAN, {"label": "исход"}, {"encoding": "cp1251"}, FIRST),
        ("a.csv", JAPANESE, {}, {"encoding": "shift_jis"}, FIRST),
        ("a.xlsx", TWO_SHEETS, {}, {"sheet": "New"}, FIRST),
        ("a.parquet", NESTED, {}, {"drop": "visits"}, FIRST),
        ("a.csv", CSV, {"features": ["age", "outcome"]}, {"features": ["age"]}, FIRST[:1]),
        ("a.xls", CSV, {}, {"format": "csv"}, FIRST),
        ("a.csv", csv(TABLE[["outcome"]].assign(id=range(60))), {}, {"features": "id"}, [0]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_each_messages_advice_works(read, name, content, given, advice, first):
    given = given | {"normalize": "none", "test_fraction": 0}
    with pytest.raises(InputError, match=f"data.{next(iter(advice))}"):
        read(name, content, **given)
    rows = read(name, content, **given | advice)[0].train.table
    assert rows.count == 60
    assert rows.take(np.arange(1))[0][0, : len(first)].tolist() == pytest.approx(first)


@pytest.mark.parametrize("content", [csv(POINTED.drop(columns="dose"), sep=";"), MIXED], ids=len)
def test_points_that_may_mark_thousands_are_pointed_out(read, content):
    def incomes(**data):
        source, _ = read("a.csv", content, normalize="none", test_fraction=0, **data)
        place = source.preprocessing["features"].index("income")
        return source.train.table.take(np.arange(60))[0][:, place].tolist(), source.preprocessing

    values, stored = incomes()
    assert values == POINTED.income.map(float).tolist()
    assert "points in income read as decimals (data.decimal=comma" in stored["notes"]["file"]
    values, stored = incomes(decimal="comma")
    assert values == TABLE.income.tolist() and "points" not in stored["notes"]["file"]


@pytest.mark.parametrize(
    ("test", "given", "cause"),
    [(TABLE.drop(columns="age"), {}, "lacks the column"), (TABLE, {"group": "age"}, "has rows in")],
)
def test_the_advice_on_a_test_file_works(read, tmp_path, test, given, cause):
    (path := tmp_path / "test.csv").write_text(csv(test), "utf-8")
    with pytest.raises(InputError, match=f"{cause}.*data.drop"):
        read("a.csv", CSV, test_path=str(path), **given)
    _, shards = read("a.csv", CSV, test_path=str(path), drop="age", normalize="none")
    assert shards.test.table.columns[0][:, 0].tolist() == TABLE.dose.tolist()


def test_a_workbook_with_a_far_cell_is_refused_before_it_is_read(read):
    import openpyxl

    book, file = openpyxl.load_workbook(io.BytesIO(TWO_SHEETS)), io.BytesIO()
    book["Old"]["ZZ900000"] = 1
    book.save(file)
    with pytest.raises(InputError, match=r"needs about .* GB"):
        read("a.xlsx", file.getvalue(), max_gb=1)


def leaf(path, users):
    parts = {name: TABLE[rows] for name, rows in users.items()}
    held = {n: {"x": p.iloc[:, :3].values.tolist(), "y": [*p.outcome]} for n, p in parts.items()}
    path.write_text(json.dumps({"users": list(held), "user_data": held}))
    return path


def test_each_user_of_a_leaf_file_is_a_worker(tmp_path):
    users = {"u2": slice(10), "u10": slice(10, 40), "u3": slice(40, 60)}
    source, shards = from_file(leaf(tmp_path / "all.json", users), normalize="none")
    assert shards.sizes[:, 0].tolist() == pytest.approx([7, 23, 15], abs=1) and not source.private
    for worker, rows in enumerate(users.values()):
        incomes = shards.table.columns[0][shards.rows[worker, 0], 2].tolist()
        assert set(incomes) <= set(TABLE.income[rows])

    leaf(tmp_path / "part0.json", dict(list(users.items())[:2]))
    leaf(tmp_path / "part1.json", {"u3": users["u3"]})
    assert by_worker(from_file(tmp_path / "part*.json", normalize="none")[1]) == by_worker(shards)
    _, tested = from_file(tmp_path / "part0.json", test_path=str(tmp_path / "part1.json"))
    assert tested.sizes[:, 0].tolist() == [9, 29] and tested.test.table.count == 20
    with pytest.raises(InputError, match=r"there are 3 users.* Leave workers unset"):
        from_file(tmp_path / "all.json", workers=2)
    assert len(from_file(tmp_path / "all.json", workers=2, partition="sorted")[1].sizes) == 2


def test_libsvm_is_told_from_a_table_by_its_lines(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{i % 2} 1:{i} 12:30 # a, b\n" for i in range(20)))
    (tmp_path / "b.txt").write_text("".join(f"{i % 2} 12:{i + 10} {i % 3}\n" for i in range(20)))
    assert from_file(tmp_path / "a.txt")[0].facts.features == 12
    data = {"name": "file", "path": str(tmp_path / "b.txt"), "label": 0}
    assert load_shards(settings(data))[0].preprocessing["features"] == ["2"]


@pytest.mark.slow
def test_a_run_without_a_table_imports_no_reader(tmp_path):
    code = (
        "import sys, distsgda; distsgda.train(rounds=1, out='run', progress=False)\n"
        "readers = {'arff', 'chardet', 'clevercsv', 'pandas', 'python_calamine'}\n"
        "assert not readers & sys.modules.keys(), readers & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
