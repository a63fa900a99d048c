"""The values that settings take, their limits, and what reading them leaves behind."""

import itertools
import logging
import os
import runpy
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf

import distsgda
from distsgda.cli import bounds, study, train
from distsgda.config import compose, from_keywords
from distsgda.config.values import to_yaml
from distsgda.training.setup import TrainingArguments

SIZES = [
    *("workers", "samples_per_worker", "rounds", "local_steps", "batch_size", "threads", "timeout"),
    *("replicates.datasets", "replicates.seeds", "solver.steps", "topology.degree"),
    *("eval_every", "checkpoint_every"),
]
ALIASES = "\n".join(
    ["settings:", "  a0: &a0 [1, 1]"]
    + [f"  a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]" for i in range(1, 9)]
)
DEEP_ALIASES = "a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [[*a{i}]]\n" for i in range(99))


@pytest.mark.parametrize("key", SIZES)
def test_each_size_has_a_limit(key):
    with pytest.raises(distsgda.InputError, match=rf"{key}=.* is not allowed.*(at most|to) "):
        from_keywords({key: 10**13})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicates": {"datasets": 2000, "seeds": 2000}}, "1,000,000 replicates"),
        ({"problem": "gan", "replicates.seeds": 10**6, "workers": 1}, "lower replicates"),
        ({"batch_size": 10**8, "memory_gb": 8}, "lower batch_size"),
        ({"problem": "gan", "batch_size": 1, "memory_gb": 0.01}, "parameters, use fewer workers"),
        ({"problem": {"name": "gan", "widths": [10**7] * 2}}, "parameters.*problem.widths"),
        ({"problem": {"name": "gan", "widths": [1] * 1001}}, "problem.widths"),
        ({"problem": {"name": "gan", "widths": range(1, 10**12)}}, "widths has too many"),
        ({"problem": {"name": "gan", "widths": 8}}, "problem.widths must be a list"),
        ({"problem": {"name": "wgan_gp", "latent": 10**9}}, "problem.latent"),
        ({"problem": {"name": "quadratic", "dim": 10**4}, "workers": 10**6}, "problem.dim"),
        ({"topology": "ring", "workers": 10**6}, "at most 131,072 workers"),
        ({"participation": 0.5, "workers": 10**6}, "lower participation"),
        ({"topology": {"name": "random_regular", "degree": 9000}, "workers": 10**5}, "degree"),
    ],
)
def test_sizes_that_are_too_large_together_are_refused_by_name(settings, message):
    with pytest.raises(distsgda.InputError, match=message):
        distsgda.train(**settings)


def test_a_round_whose_bounds_would_not_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr("distsgda.training.plan.BOUND_BYTES_PER_STEP", 10**12)
    with pytest.raises(distsgda.InputError, match="lower local_steps"):
        distsgda.train("quadratic", local_steps=100)


def test_large_runs_lie_within_the_limits():
    large = {"workers": 4096, "rounds": 10**8, "local_steps": 10**5, "replicates.seeds": 10**4}
    assert from_keywords(large).rounds == 10**8


@pytest.mark.parametrize(("size", "message"), [(2**30 + 1, "1 GiB"), (2**21, "line 1 has over")])
def test_a_huge_topology_file_is_refused(size, message):
    with Path("graph.txt").open("wb") as file:
        file.write(b"1" * 2**21)
        file.truncate(size)
    with pytest.raises(distsgda.InputError, match=message):
        distsgda.train(topology={"name": "file", "path": "graph.txt"})


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (study.main, "lr=range(1,1000000000)", "lr has too many"),
        (study.main, "lr=shuffle(range(0,1,1e-12))", "lr has too many"),
        (study.main, "seed=range(0,4,0)", "never ends"),
        (study.main, "seed=0,1 total_steps=100000000000000000 jobs=0", "total_steps"),
        (train.main, "-m seed=range(0,1000000000)", "seed has too many"),
        (train.main, "seed=range(0,200) rounds=range(1,201) hydra.mode=MULTIRUN", "40,000 runs"),
        (bounds.main, "G=1 L=1 Bx=1 By=1 samples_per_worker=9 workers=1000000000", "workers"),
    ],
)
def test_a_huge_sweep_is_refused_before_it_is_listed(main, arguments, message):
    with pytest.raises(distsgda.InputError, match=message):
        main(arguments.split())


def test_endless_values_and_too_many_jobs_are_refused(monkeypatch):
    with pytest.raises(distsgda.InputError, match="seed has too many"):
        distsgda.study(vary={"seed": itertools.count()})
    with pytest.raises(distsgda.InputError, match="lr has too many"):
        distsgda.study(vary={"seed": [0, 1]}, tune={"lr": range(10**12)}, minimise="consensus")
    monkeypatch.setattr("distsgda.studies.scheduling.PROCESS_BYTES", 1e15)
    with pytest.raises(distsgda.InputError, match="jobs=2 is too many"):
        distsgda.study(vary={"seed": [0, 1]}, jobs=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "too many values"),
        ("a: &a [*a]", "too many values"),
        (DEEP_ALIASES, "too deeply"),
        ("a: " + "[" * 500 + "]" * 500, "too deeply"),
        ("#" * 2**21, "1 MiB"),
        ("a: [1", "cannot be read"),
    ],
    ids=["aliases", "cycle", "deep_aliases", "deep", "long", "broken"],
)
def test_every_way_to_give_yaml_has_the_same_limits(text, message):
    Path("topology").mkdir()
    Path("topology/mine.yaml").write_text(text)
    for main, arguments in [
        (study.main, ["topology/mine.yaml"]),
        (train.main, ["--config-dir", ".", "topology=mine"]),
        (train.main, ["--config-path", str(Path("topology").resolve()), "-cn", "mine"]),
    ]:
        with pytest.raises(distsgda.InputError, match=rf"mine\.yaml.*{message}"):
            main(arguments)


def test_a_sweep_in_a_yaml_file_has_the_limit_of_one_on_the_command_line():
    Path("mine.yaml").write_text("hydra: {sweeper: {params: {seed: 'range(0,1000000000)'}}}")
    with pytest.raises(distsgda.InputError, match="seed has too many"):
        train.main(["--config-path", str(Path.cwd()), "-cn", "mine", "-m"])


def test_interpolations_that_multiply_are_refused():
    options = {f"a{i + 1}": f"${{problem.a{i}}}" * 10 for i in range(12)}
    with pytest.raises(distsgda.InputError, match="expand too far"):
        from_keywords({"problem": {"name": "custom", "_target_": "a.b", "a0": "x", **options}})


def test_tuples_and_numpy_values_are_the_same_settings_as_lists_and_numbers():
    def config(widths, latent, positive):
        problem = {"name": "gan", "widths": widths, "latent": latent}
        return TrainingArguments.from_keywords(
            {"problem": problem, "data": {"positive": positive}}
        ).config

    expected = to_yaml(config([8, 8], 2, [3, 8]))
    assert to_yaml(config((8, 8), np.int64(2), (3, 8))) == expected
    assert to_yaml(config(np.array([8, 8]), 2, [np.int32(3), 8])) == expected
    arrays = {"features": np.ones((4, 2)), "label": np.ones(4)}
    assert TrainingArguments.from_keywords({"data": arrays}).supplied.data is arrays


@pytest.mark.parametrize(
    ("given", "text"),
    [
        *((text, text) for text in ("over ${usd}", "${", "${a b}", "${a:b} $", r"C:\data", "1e3")),
        (r"\${lr}", "${lr}"),
        (r"a\\\${lr}", r"a\${lr}"),
    ],
)
def test_text_stays_text_when_the_stored_settings_are_read_again(given, text, monkeypatch):
    config = from_keywords({"data": {"label": given, "drop": [given]}})
    assert (config.data.label, config.data.drop) == (text, [text])
    Path("config.yaml").write_text(to_yaml(config))
    assert from_keywords(yaml.safe_load(to_yaml(config))) == config
    read = []
    monkeypatch.setattr("distsgda.training.api.run_training", lambda given, **_: read.append(given))
    train.main(["--config-path", str(Path.cwd())])
    assert read[0].config == config


def test_a_run_stores_text_that_looks_like_an_interpolation():
    rows = (f"{row % 7},{row % 2}" for row in range(60))
    Path("rows.csv").write_text("\n".join(["age,${lr} ${", *rows]))
    data = {"name": "file", "path": "rows.csv", "label": r"\${lr} ${"}
    stored = distsgda.train(data=data, workers=2, rounds=1).folder / "config.yaml"
    assert from_keywords(yaml.safe_load(stored.read_text())).data.label == "${lr} ${"


def test_a_setting_can_still_refer_to_another(monkeypatch):
    monkeypatch.setenv("PLACE", "here")
    settings = {"lr": 0.3, "lr_dual": "${lr}", "out": "${oc.env:PLACE}/${topology.name} ${usd}"}
    config = from_keywords(settings)
    assert (config.lr_dual, config.out) == (0.3, "here/complete ${usd}")
    assert compose(["lr=0.3", "lr_dual=${lr}"]).lr_dual == 0.3


BUILDER = """
def build(data):
    import distsgda
    problem = distsgda.auc(data=data)
    loss = problem.loss

    def scaled(*arguments):
        import {name}_sibling
        return {name}_sibling.FACTOR * loss(*arguments)

    problem.loss = scaled
    return problem
"""


def run_command(*arguments):
    outer, sys.argv = sys.argv, ["distsgda", *arguments]
    try:
        runpy.run_module("distsgda", run_name="__main__")
        assert sys.argv == ["distsgda", *arguments]
    finally:
        sys.argv = outer


def run_study(target, jobs):
    small = {"rounds": 1, "replicates": {"datasets": 1, "seeds": 1}, "report": False}
    distsgda.study(problem={"_target_": target}, vary={"seed": [0, 1]}, jobs=jobs, **small)


def repeat_stored(target):
    config = from_keywords({"problem": {"name": "custom", "_target_": target}, "rounds": 1})
    Path("config.yaml").write_text(to_yaml(config))
    run_command("train", "--config-path", str(Path.cwd()))


CALLS = {
    "train": lambda target: distsgda.train({"_target_": target}, rounds=1),
    "command": repeat_stored,
    "bounds": lambda target: run_command("bounds", "problem=custom", f"problem._target_={target}"),
    "study": lambda target: run_study(target, jobs=0),
    "children": lambda target: run_study(target, jobs=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_a_call_imports_from_the_current_folder_and_leaves_the_process_as_it_was(call, monkeypatch):
    import sklearn  # noqa: F401  These two set variables of their own when they are imported.
    import torch._dynamo  # noqa: F401

    def state():
        root = logging.getLogger()
        return {
            **os.environ,
            "path": [*sys.path],
            "logging": (root.level, [*root.handlers]),
            "hydra": (hydra.version.getbase(), GlobalHydra.instance().hydra),
            "job": JobRuntime().get("name"),
            "resolver": OmegaConf.create({"time": "${now:}"}).time,
        }

    Path(f"own_{call}.py").write_text(BUILDER.format(name=f"own_{call}"))
    Path(f"own_{call}_sibling.py").write_text("FACTOR = 0.5")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.delenv("GOMP_SPINCOUNT")
    with hydra.initialize(version_base="1.2", job_name="outer"):
        OmegaConf.register_new_resolver("now", lambda: "the caller's", replace=True)
        before = state()
        CALLS[call](f"own_{call}.build")
        assert state() == before


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"problem": torch.nn.Linear(2, 1)}, "instance of distsgda.Problem, not Linear"),
        ({"data": torch.utils.data.DataLoader(range(9))}, "give its .dataset"),
        ({"start_from": torch.nn.Linear(2, 1)}, "a Result or a run's folder, not a Linear"),
    ],
)
def test_a_torch_object_in_the_wrong_place_is_named(keywords, message):
    with pytest.raises(distsgda.InputError, match=message):
        distsgda.train(**keywords)
