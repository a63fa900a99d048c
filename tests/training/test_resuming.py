"""What one process does with a folder that it has used before."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from jobs import assert_close, assert_identical, saved_rounds, summary

import distsgda
from distsgda import InputError
from distsgda.runs import identity
from distsgda.runs.folder import RunFolder
from distsgda.training import setup

SMALL = {"problem": "quadratic", "workers": 4, "local_steps": 2, "eval_every": 2, "rounds": 12}
SMALL |= {"checkpoint_every": 4, "dtype": "float64", "topology": "ring", "out": "run"}
SMALL |= {"samples_per_worker": 4}


def train(**changes):
    return distsgda.train(**SMALL | changes)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    train(out=folder / "run", rounds=8)
    train(out=folder / "straight")
    return folder


@pytest.fixture
def straight(made):
    """The run of 12 rounds, while `run` holds its first 8, with checkpoints at 4 and 8."""
    shutil.copytree(made / "run", "run")
    return made / "straight"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "adam", "topology": "matching", "schedule": "decay", "dtype": "float32"},
        {"algorithm": "optimistic", "compression": "topk", "shadow": "off"},
        {"algorithm": "sgda_plus", "engine": "loop", "participation": 0.5},
    ],
    ids=lambda settings: settings["algorithm"],
)
def test_more_rounds_continue_with_all_state(settings, capsys):
    train(**settings, out="straight")
    train(**settings, rounds=6)
    train(**settings)
    assert "from the checkpoint at round 6" in capsys.readouterr().out
    assert_identical("run", "straight")
    assert saved_rounds("run") == [8, 12]


def test_a_finished_run_is_shown_and_not_written(straight, capsys):
    before = contents("run")
    result = train(rounds=8)
    assert "already finished" in capsys.readouterr().out
    assert contents("run") == before
    assert len(result.metrics) == 8 and result.x


def test_a_finished_run_that_lost_its_model_makes_it_again(straight, made):
    Path("run/model.safetensors").unlink()
    train(rounds=8)
    assert_identical("run", made / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, r"\(lr was 0.01, and is now 0.5\)"),
        ({"topology": "star"}, r"\(topology was ring, and is now star\)"),
        ({"algorithm": "adam"}, r"\(algorithm was sgda, and is now adam\)"),
        ({"lr_dual": 0.5}, "lr_dual was None"),
        ({"shadow": "off"}, "it has a shadow run, and now shadow=off"),
        ({"rounds": 5}, "already holds 8 rounds"),
    ],
)
def test_another_run_is_refused_and_harms_nothing(straight, change, message):
    before = contents("run")
    with pytest.raises(InputError, match=message):
        train(**change)
    assert contents("run") == before


def test_default_folders_follow_the_identity():
    changes = [{}, {"rounds": 4, "timeout": 9}, {"shadow": "off"}, {"rounds": 2}]
    first, longer, unpaired, shorter = (
        train(**{"out": None, "rounds": 2} | change) for change in changes
    )
    assert first.folder == longer.folder
    assert len({first.folder, unpaired.folder, shorter.folder}) == 3
    assert "stability/argument" not in unpaired.metrics


def test_a_release_that_adds_a_setting_finds_and_resumes_the_run(monkeypatch, capsys):
    folder = train(out=None, rounds=4).folder
    settings_of = identity.settings_of

    def add_setting(value):
        def with_new(config):
            return settings_of(config) | {"new": value if config.problem else "default"}

        for module in (identity, setup):
            monkeypatch.setattr(module, "settings_of", with_new)

    add_setting("other")
    with pytest.raises(InputError, match="new was default, and is now other"):
        train(out=folder)
    add_setting("default")
    assert train(out=None).folder == folder
    assert "from the checkpoint at round 4" in capsys.readouterr().out


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


DAMAGE = {
    "tensor": ("side1*", flip_last_bit),
    "missing": ("side0*", Path.unlink),
    "log": ("metrics.csv", lambda path: path.write_bytes(path.read_bytes()[:-30])),
    "empty manifest": ("manifest.json", lambda path: path.write_text("")),
    "edited manifest": (
        "manifest.json",
        lambda path: path.write_text(path.read_text().replace('"round": 8', '"round": 9')),
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_says_so(straight, kind, capsys):
    pattern, damage = DAMAGE[kind]
    damage(next(Path("run/checkpoints/round-000000008").glob(pattern)))
    train()
    text = capsys.readouterr().out
    assert "skipped run/checkpoints/round-000000008" in text and "checkpoint at round 4" in text
    assert_identical("run", straight)


def test_the_previous_checkpoint_that_is_kept_is_a_whole_one(straight):
    flip_last_bit(Path("run/checkpoints/round-000000008/events"))
    train(checkpoint_every=None)
    assert saved_rounds("run") == [4, 12]


def test_with_no_whole_checkpoint_the_run_starts_again(straight, capsys):
    for manifest in Path("run").glob("checkpoints/*/manifest.json"):
        manifest.write_text("[]")
    train()
    assert "round-000000004" in capsys.readouterr().out
    assert_identical("run", straight)


def test_checkpoints_alone_say_whose_they_are_and_bring_everything_back(straight):
    Path("run/summary.json").write_text("{")
    with pytest.raises(InputError, match="If it is damaged, delete it"):
        train()
    for file in filter(Path.is_file, Path("run").iterdir()):
        file.unlink()
    with pytest.raises(InputError, match="lr was"):
        train(lr=0.5)
    train()
    assert_identical("run", straight)


def test_a_newer_format_and_a_foreign_folder_are_refused(straight):
    Path("run/summary.json").write_text(json.dumps(summary("run") | {"format": 2}))
    with pytest.raises(InputError, match="newer distsgda"):
        train()
    with pytest.raises(InputError, match="not a run folder"):
        train(out=".")


def test_a_late_refusal_leaves_no_folder():
    with pytest.raises(InputError, match="memory_gb"):
        train(memory_gb=1e-9)
    assert not Path("run").exists()


def test_replicates_resume_in_other_batches():
    replicates = {"replicates": {"datasets": 2, "seeds": 3}, "algorithm": "momentum"}
    train(**replicates, out="straight")
    at_once = [
        train(**replicates, rounds=rounds, memory_gb=gb).summary["layout"]["replicates_at_once"]
        for rounds, gb in [(4, 2.4e-5), (8, None), (12, 1.2e-5)]
    ]
    assert at_once == [3, 6, 2]
    assert_close("run", "straight")


def test_a_run_that_came_between_the_look_and_the_lock_is_not_overwritten(made, monkeypatch):
    claim = RunFolder.claim

    def claim_late(folder, required):
        shutil.copytree(made / "run", "run")
        return claim(folder, required)

    monkeypatch.setattr(RunFolder, "claim", claim_late)
    with pytest.raises(InputError, match="lr was"):
        train(lr=0.5)
    assert_identical("run", made / "run")


def unpooling_loss(x, y, batch):
    """torch has no deterministic kernel for unpooling, and on a CPU needs none."""
    pooled, places = torch.nn.functional.max_pool1d(
        (x["w"] * batch)[:, None], 2, return_indices=True
    )
    return (torch.nn.functional.max_unpool1d(pooled, places, 2) * y["v"]).mean()


@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_users_code_gets_a_fresh_folder_except_in_a_restart(monkeypatch):
    problem = distsgda.Problem({"w": torch.ones(4)}, {"v": torch.ones(4)}, unpooling_loss)
    own = {"data": torch.arange(80.0).view(20, 4) / 80, "rounds": 2, "engine": "loop", "out": None}

    def folder(problem=problem, **changes):
        return train(problem=problem, **own | changes).folder

    first = folder()
    busy = RunFolder(first.with_name(f"{first.name}-2"))
    busy.claim()
    third = folder()
    assert third.name == f"{first.name}-3"
    busy.release()
    other = dataclasses.replace(problem, loss=lambda *parts: 2 * unpooling_loss(*parts))
    with pytest.raises(InputError, match="made by other code"):
        folder(other, out=first)

    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    shutil.rmtree(third)
    (first / "summary.json").write_text(json.dumps(summary(first) | {"status": "running"}))
    assert folder() == first
    assert folder() != first
