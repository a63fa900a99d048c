"""What a run and a study show in a terminal and in a notebook."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import rich.console
import torch
from methods import ServerStep, WithHook

import distsgda
from distsgda.errors import gigabytes

SMALL = {"problem": "quadratic", "workers": 2, "rounds": 4, "eval_every": 2}
MARKUP = "<b>[bold]a&b"


@pytest.fixture
def outputs(monkeypatch):
    """Stands in for a notebook, and holds each output's versions."""
    found = []

    def display(content, **_):
        found.append(versions := [content])
        return SimpleNamespace(update=lambda content, **_: versions.append(content))

    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    return found


def test_a_run_has_one_output_in_a_notebook_and_its_result_is_a_table(outputs, capsys):
    result = distsgda.train(**SMALL, out=MARKUP, callbacks=[lambda now: now.log(MARKUP, 0.25)])
    (versions,) = outputs
    assert any("<progress" in version["text/html"] for version in versions)
    assert "<progress" not in versions[-1]["text/html"] and not capsys.readouterr().out
    for page in (versions[-1]["text/html"], result._repr_html_()):
        assert "<b>" not in page and page.count("&lt;b&gt;[bold]a&amp;b") >= 2
        assert f"{result.summary['metrics']['stability/argument']:.4g}" in page


def test_a_study_has_one_output_in_a_notebook(outputs):
    distsgda.study(vary={"lr": [0.01, 0.1]}, jobs=0, report=False, **SMALL)
    (versions,) = outputs
    assert any("<progress" in version["text/html"] for version in versions)
    assert "0.01 → 0.1" in versions[-1]["text/plain"]


def test_the_header_names_what_is_not_the_default(capsys):
    def header(**settings):
        distsgda.train(**SMALL | settings, lr=0.01, engine="loop")
        lines = capsys.readouterr().out.partition("folder")[0].splitlines()
        return {line[:10].strip(): line[10:] for line in lines}

    assert not {"optimizer", "hooks", "callbacks", "stops"} & header().keys()
    own = {"algorithm": WithHook(ServerStep(1.5)), "callbacks": [repr, partial(id)]}
    found = header(**own, optimizer=torch.optim.NAdam, optimizer_dual="sgd")
    assert found["steps"] == "WithHook, lr 0.01, batch 1"
    assert (found["hooks"], found["callbacks"]) == ("ServerStep", "repr, id")
    assert found["optimizer"] == "NAdam for x, SGD for y"
    found = header(eval_every=1, early_stopping={"metric": "objective/train"})
    assert found["stops"].endswith("has not fallen in 5 evaluations, with one every round")
    found = header(optimizer="adamw", schedule={"name": "cosine", "warmup": 2}, clip_norm=1)
    assert found["optimizer"] == "AdamW"
    assert "2 rounds of warm-up, cosine schedule, batch 1, gradients clipped to 1" in found["steps"]


def test_sizes_read_as_people_write_them():
    sizes = [gigabytes(size) for size in (1.2504e12, 1.25e10, 4e9, 6e3)]
    assert sizes == ["1,250 GB", "12.5 GB", "4 GB", "0.000006 GB"]
