"""The command as users type it."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import command, real_data

import distsgda
from distsgda import algorithms
from distsgda.config import compose
from distsgda.config.building import builder_for
from distsgda.config.composition import GROUPS, options
from distsgda.problems import catalogue
from distsgda.training.api import run_training
from distsgda.training.setup import TrainingArguments


def summaries():
    return [json.loads(path.read_text()) for path in Path().rglob("summary.json")]


@pytest.mark.parametrize("arguments", ["--help", "train --help", "train --cfg job"])
def test_help_does_not_import_torch(arguments):
    done = command(*arguments.split(), env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout
    assert "distsgda.cli" in imported and "torch" not in imported
    assert not any(Path().iterdir())


def test_groups_come_from_the_users_own_folder_too():
    Path("mine/topology").mkdir(parents=True)
    Path("mine/topology/mine.yaml").write_text("name: star\n")
    done = command("train", "--config-dir", "mine", "--cfg", "job", "topology=mine", "problem=gan")
    settings = yaml.safe_load(done.stdout)
    assert (settings["topology"]["name"], settings["batch_size"]) == ("star", 64)


def test_a_runs_own_config_repeats_it_and_is_never_silently_hidden():
    first = distsgda.train(rounds=3, lr=0.02, out="first", progress=False)
    hidden = command("train", "--config-dir", "first")
    assert hidden.returncode == 2 and "--config-path" in hidden.stderr
    assert command("train", "--config-path", first.folder, "out=second").returncode == 0
    assert distsgda.load("second").metrics.equals(first.metrics)


def test_multirun_trains_each_setting_in_a_folder_of_its_own():
    done = command("train", "--multirun", "lr=0.1,0.2", "rounds=2")
    assert done.returncode == 0, done.stderr
    assert sorted(summary["identity"]["lr"] for summary in summaries()) == [0.1, 0.2]
    assert "\x1b" not in done.stdout and "round 2/2" in done.stdout
    assert [path.name for path in Path().iterdir()] == ["runs"]


@real_data
def test_torchrun_trains_workers_and_shadows_and_speaks_once():
    done = command("train", "data=w5a", "topology=ring", "rounds=5", processes=4)
    assert done.returncode == 0, done.stderr
    (summary,) = summaries()
    assert (summary["layout"]["workers"], summary["layout"]["backend"]) == (2, "gloo")
    assert done.stdout.count("stability/argument") == done.stdout.count("λ = ") == 1


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [("worker=3", 2, "Did you mean workers?"), ("lr=30", 3, "non-finite in round")],
)
def test_a_failure_is_one_line_and_an_exit_status(override, status, message):
    done = command("train", override)
    assert done.returncode == status
    assert len(done.stderr.splitlines()) == 1 and message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"), [("topology=rign", "no topology=rign"), ("--multirun", "study")]
)
def test_under_torchrun_a_mistake_is_told_once(arguments, message):
    done = command("train", arguments, processes=3)
    told = [line for line in done.stderr.splitlines() if line.startswith("distsgda:")]
    assert done.returncode != 0
    assert len(told) == 1 and message in told[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lr=fast", "lr cannot take this value"),
        ("lr=-1", "lr=-1.0 is not allowed: use at least 0"),
        ("lr=nan", "lr=nan is not allowed"),
        ("lr=0.1,0.2", "distsgda study"),
        ("out=a=b", "out=a=b cannot be read.*quote"),
        ("schedule.alpha=0.6", "belongs to schedule=decay"),
        ("compression.fraction=0.5", "belongs to compression=topk"),
        ("algorithm.beta1=0.9", "belongs to algorithm=adam"),
        ("rounds=0", "at least 1"),
        ("batch_size=all", "1 to 100,000,000, or full"),
        ("shadow=maybe", "one of auto, group, inline, off"),
        ("data=cifar", "digits, file, mnist, w5a"),
        ("data.rot=here", "Did you mean data.root"),
        ("+colour=red", "no setting colour"),
        ("problem.radius=big", "problem.radius=big"),
        ("+problem.depth=3", "depth"),
        ("problem=custom", r"problem\._target_ has no value"),
        ("samples_per_worker=5000", "samples_per_worker"),
        ("shadow=group", "even number of processes"),
        ("data=file data.path=absent.svm", "absent.svm"),
        ("device=cuda:99", "device=cpu"),
        ("memory_gb=1e-7", "raise memory_gb"),
    ],
)
def test_bad_input_names_its_cause_and_writes_no_file(overrides, message):
    with pytest.raises(distsgda.InputError, match=message):
        run_training(TrainingArguments(compose(overrides.split())))
    assert not list(Path().rglob("[!.]*.*"))


def test_every_option_composes_and_states_its_builders_defaults():
    for group in GROUPS:
        for name in set(options(group)) - {"custom"}:
            section = getattr(compose([f"{group}={name}"]), group)
            if group in ("problem", "algorithm"):
                built_in = catalogue.BUILT_IN if group == "problem" else algorithms.BUILT_IN
                builder = builder_for(group, section, built_in)
                parameters = inspect.signature(builder.function).parameters
                defaults = {key: parameters[key].default for key in builder.options}
                assert json.dumps(builder.options) == json.dumps(defaults), name


def test_an_installed_wheel_runs_outside_the_checkout(tmp_path):
    checkout = Path(__file__).parents[2]
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=checkout, text=True)
    for name in filter(None, tracked.split("\0")):
        (copy := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes((checkout / name).read_bytes())
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", *install, "./source"], check=True)

    def files(root):
        found = (path for path in root.rglob("*") if path.suffix in (".py", ".yaml", ".jinja"))
        return {path.relative_to(root) for path in found}

    source, site = tmp_path / "source", tmp_path / "site" / "distsgda"
    assert files(site) == files(source / "distsgda") | {"conf" / p for p in files(source / "conf")}
    done = command("train", "rounds=2", env={**os.environ, "PYTHONPATH": str(site.parent)})
    assert done.returncode == 0, done.stderr
    assert (site / "conf" / "__pycache__").exists(), "the run used the checkout, not the wheel"


def test_an_id_column_with_gaps_does_not_become_a_feature():
    rows = (f"{7 * row + row % 3},{row % 5},{int(row > 40)}" for row in range(80))
    Path("sorted.csv").write_text("\n".join(["patient,dose,label", *rows]))
    result = distsgda.train(data={"name": "file", "path": "sorted.csv"}, rounds=1, progress=False)
    assert result.summary["preprocessing"]["features"] == ["dose"]
