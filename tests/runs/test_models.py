"""`Result.model` gives every replica, `start_from` goes on from each, and weights are kept once."""

import shutil
import tarfile
from itertools import product
from pathlib import Path

import jobs
import numpy as np
import pytest
import released_runs
import torch
from support import on_ranks, stability
from torch import nn

import distsgda
from distsgda import InputError

BASE = {"problem": "quadratic", "topology": "ring", "dtype": "float64", "progress": False}
BASE |= {"workers": 4, "samples_per_worker": 6, "rounds": 4, "local_steps": 2, "eval_every": 2}
BASE |= {"batch_size": 2, "lr": 0.05, "replicates": {"datasets": 2}, "engine": "loop"}
REPLICAS = list(product(range(2), (False, True), (None, 0, 1, 2, 3)))
ROWS = torch.randn(80, 3, generator=torch.Generator().manual_seed(0))


def train(out="run", **changes):
    return distsgda.train(**BASE | changes, out=out)


def flat(model):
    players = (p if isinstance(p, dict) else dict(p.named_parameters()) for p in (model.x, model.y))
    return torch.cat([p[name].detach().flatten() for p in players for name in sorted(p)])


def all_models(result):
    return torch.stack([flat(result.model(*replica)) for replica in REPLICAS])


def with_frozen_network(width=4, seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 4))
    base.requires_grad_(False)
    x = nn.Sequential(base, nn.BatchNorm1d(4), nn.Linear(4, 1))
    y = nn.Sequential(base, nn.Linear(4, 1))

    def loss(x, y, batch):
        error = x(batch[0]) - batch[1][:, None]
        return (error.square() + error * y(batch[0]) - y(batch[0]).square()).mean()

    return {"problem": distsgda.Problem(x, y, loss), "data": (ROWS, ROWS.sum(1)), "lr": 0.01}


@pytest.mark.parametrize("own", [dict, with_frozen_network])
def test_the_models_have_the_distances_that_were_logged(own):
    result = train(**own())
    for replicate, logged in enumerate(result.metrics.tail(2).to_dict("records")):
        gaps = [
            float(
                (
                    flat(result.model(replicate, False, w)) - flat(result.model(replicate, True, w))
                ).norm()
            )
            for w in (None, 0, 1, 2, 3)
        ]
        assert gaps[0] == pytest.approx(logged["stability/argument"], 1e-9) and gaps[0] > 0
        assert np.mean(gaps[1:]) == pytest.approx(logged["stability/worker"], 1e-9)
    torch.testing.assert_close(all_models(result)[1:5].mean(0), flat(result))


def test_the_running_average_of_any_replica():
    result = train()
    gap = flat(result.average.model(1)) - flat(result.average.model(1, shadow=True))
    assert float(gap.norm()) == pytest.approx(result.metrics["average/stability/argument"].iloc[-1])


def both_stages(out, **changes):
    first = train(f"{out}/first", **changes)
    second = train(f"{out}/second", start_from=first, algorithm="momentum", **changes)
    return all_models(first), all_models(second)


@pytest.mark.slow
def test_models_and_start_from_agree_in_every_layout():
    alone = both_stages("alone")
    torch.testing.assert_close(both_stages("turns", memory_gb=8e-6), alone, rtol=0, atol=1e-12)
    assert jobs.summary("turns/second")["layout"]["replicates_at_once"] == 1
    for shadow, processes in (("group", 4), ("inline", 3)):
        for found in on_ranks(processes, both_stages, shadow, shadow=shadow):
            torch.testing.assert_close(found, alone, rtol=0, atol=1e-12)
        jobs.assert_close(f"{shadow}/second", "alone/second")


def test_a_released_folder_gives_its_models_and_can_be_started_from():
    shutil.copytree(Path(__file__).parent / "format1", "old")
    old = distsgda.load("old")
    gap = flat(old.model(shadow=True)) - flat(old)
    assert float(gap.norm()) == pytest.approx(old.metrics["stability/argument"].iloc[-1])
    with tarfile.open(Path(__file__).parent / "released_runs.tar.gz") as archive:
        archive.extractall(filter="data")
    with pytest.raises(InputError, match=r"distsgda\.load\(folder, problem\)"):
        distsgda.load("own_code").model(worker=1)
    own = distsgda.load("own_code", released_runs.own_code()["problem"])
    gap = flat(own.model(shadow=True)) - flat(own)
    assert float(gap.norm()) == pytest.approx(own.metrics["stability/argument"].iloc[-1])
    still = released_runs.train("own_code", start_from="own_code", lr=0, out="next")
    torch.testing.assert_close(flat(still.model(shadow=True)), flat(own.model(shadow=True)))


def test_a_model_that_is_not_there_is_refused():
    result = train(checkpoints=False)
    assert torch.equal(flat(result.model()), flat(result))
    for arguments, message in [([2], "use 0 to 1"), ([0, 0, -1], "use 0 to 3"), ([1], "checkp")]:
        with pytest.raises(InputError, match=message):
            result.model(*arguments)


def test_start_from_goes_on_as_a_longer_run_would():
    full = {"batch_size": "full"}
    first, long = train("first", **full), train("long", rounds=8, **full)
    second = train(start_from=first, **full)
    torch.testing.assert_close(all_models(second), all_models(long), rtol=0, atol=1e-12)
    for name in ("stability/argument", "stability/worker", "consensus"):
        np.testing.assert_allclose(second.metrics[name], long.metrics[name][8:], rtol=1e-9)
    moved = [float((flat(second.model(r)) - flat(first.model(r))).norm()) for r in range(2)]
    assert second.metrics["distance_from_start"].tail(2).tolist() == pytest.approx(moved)
    assert long.summary["bounds"]["ceilings"] and not second.summary["bounds"]["ceilings"]


def test_start_from_takes_buffers_and_frozen_weights_along():
    still = {"topology": "complete"}
    first = train("first", **with_frozen_network(), **still)
    second = train(**with_frozen_network(seed=1) | {"lr": 0}, **still, start_from=first.folder)
    torch.testing.assert_close(all_models(second), all_models(first))
    assert second.model(1, True, 2).x[1].num_batches_tracked == 16


def test_start_from_resumes_exactly_and_is_part_of_the_identity():
    first, own = train("first"), {"algorithm": "sgda_plus", "compression": "topk"}
    train("resumed", start_from=first, rounds=2, **own)
    shutil.copytree("first", "moved")
    train("resumed", start_from="moved", **own), train("whole", start_from=first, **own)
    jobs.assert_identical("resumed", "whole")
    for other in (None, train("other", lr=0.01)):
        with pytest.raises(InputError, match="start_from had other models"):
            train("whole", start_from=other, **own)


def test_start_from_resumes_whatever_the_problems_own_weights_are():
    first, own = train("first", **with_frozen_network()), {"algorithm": "sgda_plus"}
    for seed, (out, rounds) in enumerate([("resumed", 2), ("resumed", 4), ("whole", 4)], start=1):
        train(out, **with_frozen_network(seed=seed), **own, start_from=first, rounds=rounds)
    jobs.assert_identical("resumed", "whole")


def test_each_stage_draws_batches_of_its_own():
    def loss(x, y, batch):
        return -x["counts"][batch[0].long()].sum()

    problem = distsgda.Problem({"counts": torch.zeros(80)}, {}, loss)
    own = {"problem": problem, "data": (torch.arange(80.0), torch.zeros(80)), "lr": 4}
    stages = [train("1", **own)]
    stages += [train(out, **own, start_from=earlier) for earlier, out in ("12", "23")]
    counts = torch.stack([torch.zeros(80), *map(flat, stages)]).diff(dim=0).round()
    assert counts.sum(1).tolist() == [64] * 3 and len(counts.unique(dim=0)) == 3


def test_start_from_with_no_replacement_gives_exactly_equal_twins():
    second = train(start_from=train("first"), perturb="none", engine="vectorised")
    figures = stability(second.metrics)
    assert figures.size and not figures.any()


def test_a_study_compares_what_it_starts_from():
    starts = [train("slow", lr=0.01), train("quick")]
    held = BASE | {"lr": 0, "replicates": {"datasets": 2, "seeds": 1}}
    study = distsgda.study(vary={"start_from": starts}, jobs=0, report=False, **held)
    ends = np.concatenate([start.metrics["stability/argument"].tail(2) for start in starts])
    np.testing.assert_allclose(study.results["stability/argument"], ends)


def test_a_start_that_does_not_fit_gets_one_message():
    first, auc = train("first"), {"problem": "auc"}
    for changes, message in [
        ({"workers": 5}, "use workers=4"),
        ({"replicates": {"seeds": 2}}, "use replicates.datasets=2 replicates.seeds=1"),
        (
            auc | {"seed": 1, "start_from": train("auc", **auc)},
            "would be false: use seed=0, or shadow=off",
        ),
        ({"perturb": "single"}, "use perturb=per_worker"),
        ({"start_from": train("single", shadow="off")}, "had no shadow run"),
        ({"start_from": "nowhere"}, "not a run folder"),
        ({"start_from": first.average}, "not its average"),
        ({"start_from": train("unsaved", checkpoints=False)}, "checkpoints=true"),
        (with_frozen_network(), "do not fit this problem"),
    ]:
        with pytest.raises(InputError, match=message):
            train(**{"start_from": first} | changes)
        assert not Path("run").exists()
    train("first", rounds=6)
    with pytest.raises(InputError, match="has changed since"):
        train(start_from=first)


def test_frozen_weights_are_stored_once():
    own = with_frozen_network(width=500)
    result = train(**own, checkpoint_every=2)
    frozen = own["problem"].x[0][1].weight
    stored = sum(file.stat().st_size for file in Path("run").rglob("*") if file.is_file())
    assert 8 * frozen.numel() < stored < 1.2 * 8 * frozen.numel()
    twin = distsgda.load(result.folder, own["problem"]).model(1, True, 3)
    assert torch.equal(twin.x[0][1].weight, frozen.double())
    assert torch.equal(twin.y[0][1].weight, frozen.double())
