"""The page and the figures, for runs and for studies."""

import csv
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import distsgda
from distsgda.cli.report import main
from distsgda.report import run_figures, study_figures
from distsgda.studies.record import Record

FEW = {"rounds": 6, "replicates": {"datasets": 3, "seeds": 2}, "progress": False}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [found[attribute] for _, found in self.tags if attribute in found]


def test_a_study_ends_with_a_whole_page_in_which_names_stay_text():
    markup, formula = "<script>$\\frac{1}$</script>", "=1+1"
    methods = {markup: {}, formula: {"lr": 0.1}, "wild": {"lr": 1e9}}
    unbounded = {"name": "quadratic", "radius": None}
    result = distsgda.study(
        problem=unbounded, vary={"method": methods}, metrics=["consensus", "typo"], jobs=0, **FEW
    )
    page = Page(result.folder)
    assert markup in page.text and "script" not in dict(page.tags)
    assert "wild has no mean: diverged" in page.text and "No run measured typo" in page.text
    assert len(page.values("src")) == 3
    assert all(source.startswith("data:image/png") for source in page.values("src"))
    assert all((result.folder / link).exists() for link in page.values("href") if link[0] != "#")
    assert (result.folder / "figures/curves.pdf").read_bytes().startswith(b"%PDF")
    with (result.folder / "results.csv").open() as file:
        assert {row["method"] for row in csv.DictReader(file)} == {markup, f"'{formula}", "wild"}


def test_figures_show_the_means_the_bounds_and_the_advised_rate():
    result = distsgda.study(
        problem="quadratic",
        vary={"lr": [0.01, 0.1]},
        metrics="stability/argument",
        **FEW | {"jobs": 0, "report": False},
    )
    [part], means = result.parts, result.results.groupby("lr").mean(numeric_only=True)
    [curves], [final] = study_figures.curves(part), study_figures.final_values(part)
    ends = [line.get_ydata()[-1] for line in curves.figure.axes[0].lines]
    assert ends == pytest.approx([*means["stability/argument"], *means["bound/argument"]])
    advised = np.log10(part.section.sweeps[0].advised)
    assert [advised, advised] in [list(line.get_xdata()) for line in final.figure.axes[0].lines]


def test_runs_of_equal_work_are_drawn_and_averaged_by_their_steps():
    vary, quiet = {"lr": [0.01, 0.1], "local_steps": [1, 4]}, {"progress": False, "report": False}
    result = distsgda.study(problem="quadratic", vary=vary, total_steps=8, jobs=0, **quiet)
    [curves] = study_figures.curves(result.parts[0])
    line = curves.figure.axes[0].lines[0]
    assert line.get_xdata().tolist() == [4, 8]
    slow = result.results.query("lr == 0.01")["stability/argument"]
    assert line.get_ydata()[-1] == pytest.approx(slow.mean())


def test_a_gan_has_a_row_for_each_player_with_its_layers_dashed():
    gan = {"name": "gan", "latent": 2, "widths": [3]}
    result = distsgda.study(
        problem=gan, vary={"lr": [0.01, 0.1]}, **FEW | {"rounds": 2, "jobs": 0, "report": False}
    )
    [players] = study_figures.players(result.parts[0])
    generator, discriminator = players.figure.axes
    assert "generator" in generator.get_ylabel() and "discriminator" in discriminator.get_ylabel()
    dashed = [line.get_ydata() for line in generator.lines if line.is_dashed()]
    solid = [line.get_ydata() for line in generator.lines if not line.is_dashed()]
    np.testing.assert_allclose(np.reshape(dashed, (2, 2, -1)).sum(0), solid, rtol=1e-9)

    run = next(iter(result.runs.values()))
    main([str(run)])
    assert {"players", "samples", "graph"} <= {path.stem for path in run.glob("figures/*.pdf")}


def test_the_label_mix_is_that_of_the_shards():
    run = distsgda.train(data={"partition": "sorted"}, workers=4, rounds=1, progress=False)
    [mix] = run_figures.label_mixes([Record(run.folder)])
    shares = [bar.get_height() for bar in mix.figure.axes[0].patches]
    assert len(shares) == 4 and (shares[0], shares[-1]) == (0, 1)


def test_a_diverged_run_is_reported_without_importing_what_its_folder_names():
    with pytest.raises(distsgda.DivergedError):
        distsgda.train(lr=1e3, risks="off", average=False, out="wild", progress=False)
    config = Path("wild/config.yaml")
    config.write_text(config.read_text().replace("name: auc", "name: auc\n  _target_: no.such"))
    main(["wild"])
    assert "diverged in round" in Page(Path("wild")).text


def test_a_folder_that_is_no_run_is_refused():
    with pytest.raises(distsgda.InputError, match="no run or study"):
        main(["nowhere"])
    assert not Path("nowhere").exists()
