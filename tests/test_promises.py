"""Every switch keeps the three promises: layouts agree, a resume is exact, and null twins give 0.

A new switch needs a row in SWITCHES, or the last test fails.
"""

from dataclasses import asdict
from pathlib import Path

import model_zoo as zoo
import networkx
import pytest
import torch
from dataset_zoo import Augmented
from methods import ClientSampling, HybridTracking, RobustAveraging, ServerStep, WithHook
from support import assert_same_metrics, on_ranks, stability

import distsgda
from distsgda.config import Config
from distsgda.config.composition import GROUPS, options
from distsgda.runs.identity import INCIDENTAL

BASE = {"problem": "quadratic", "topology": "ring", "dtype": "float64", "progress": False}
BASE |= {"workers": 4, "samples_per_worker": 4, "rounds": 4, "local_steps": 2, "eval_every": 2}
BASE |= {"batch_size": 2, "lr": 0.02}
SMALL_NETWORKS = {"latent": 2, "widths": [3]}

SWITCHES = {
    "replicates": {"replicates": {"datasets": 2, "seeds": 2}, "topology": "complete", "seed": 5},
    "alternating": {"algorithm": "alternating", "topology": "star", "lr_dual": 0.05},
    "extragradient": {"algorithm": "extragradient", "topology": "exponential", "average": False},
    "optimistic": {"algorithm": "optimistic", "topology": "one_peer", "correction": "tracking"},
    "momentum": {"algorithm": "momentum", "topology": "matching", "compression": "bfloat16"},
    "adam": {"algorithm": "adam", "topology": "hypercube", "schedule": "decay"},
    "sgda_plus": {"algorithm": {"name": "sgda_plus", "period": 3}, "topology": "meshgrid"},
    "topk": {"compression": "topk", "topology": "random_regular", "perturb": "single"},
    "tracking": {"correction": "tracking", "participation": 0.5, "topology": "torus"},
    "full batches": {"problem": "pl_quadratic", "batch_size": "full", "perturb": "extreme"},
    "estimates": {"risks": "estimate", "solver": {"steps": 1}},
    "auc": {"problem": "auc", "data": {"partition": "dirichlet"}},
    "sparse": {"problem": "robust_logistic", "data": {"sparse": True}},
    "gan": {"problem": {"name": "gan", **SMALL_NETWORKS}},
    "wgan_gp": {"problem": {"name": "wgan_gp", **SMALL_NETWORKS}, "lr": 1e-3},
    "server step": {"algorithm": WithHook(ServerStep(1.5))},
    "client sampling": {"algorithm": WithHook(ClientSampling(2)), "replicates": {"seeds": 2}},
    "robust averaging": {"algorithm": WithHook(RobustAveraging(4, 2))},
    "two mixings": {"algorithm": WithHook(HybridTracking(0.1)), "local_steps": 1},
    # The horizons are fixed, since a resumed run begins with fewer rounds.
    "critic steps": {"algorithm": {"name": "alternating", "dual_steps": 2}, "optimizer": "adam"}
    | {"optimizer_dual": "rmsprop", "schedule": {"name": "cosine", "horizon": 4, "warmup": 1}},
    "adamw": {"optimizer": "adamw", "optimizer_dual": "sgd", "clip_norm": 0.5, "schedule": "step"},
    "mixed state": {"optimizer": "rmsprop", "optimizer_dual": "adamw", "mix_state": True}
    | {"schedule": {"name": "linear", "horizon": 4}},
    "any optimizer": {"optimizer": torch.optim.Adafactor, "optimizer_dual": "adam"}
    | {"mix_state": True, "schedule": lambda round, step: 1 / (round + step)},
    "sgd's options": {"optimizer": {"name": "sgd", "momentum": 0.5, "weight_decay": 0.1}}
    | {"optimizer_dual": "same", "correction": "tracking"},
    "own graph": {"topology": networkx.path_graph("abcd")},
    "epochs": {"sampling": "epochs", "batch_size": 3},
    "dropout": {"problem": zoo.build(zoo.dropout), "shards": zoo.shards()},
    "augmented": {"problem": "auc", "data": Augmented(), "test_data": Augmented(9, 50)}
    | {"sampling": "epochs", "data.validation_fraction": 0.2},
    "streamed": {"problem": "auc", "data": Augmented(1200), "data.max_gb": 1e-4},
    "early stopping": {"rounds": 6}
    | {"early_stopping": {"metric": "distance_from_start", "mode": "min", "patience": 1}},
    "start from": {"start_from": "first", "algorithm": "momentum"},
}
LAYOUTS = {"group": 4, "inline": 3}


def train(name, out, **changes):
    settings = BASE | SWITCHES[name] | changes
    if "start_from" in settings:
        settings["start_from"] = distsgda.train(**BASE, engine="loop", out=Path(out, "first"))
    return distsgda.train(**settings, out=Path(out, name))


def train_all(folder, shadow):
    for name in SWITCHES:
        train(name, folder, shadow=shadow, engine="loop")


@pytest.fixture(scope="module")
def spread(tmp_path_factory):
    """The folders of every switch on several ranks. One start-up serves them all."""
    folder = tmp_path_factory.mktemp("spread")
    for shadow, processes in LAYOUTS.items():
        on_ranks(processes, train_all, folder / shadow, shadow)
    return folder


@pytest.mark.slow
def test_layouts_agree(spread):
    for name in SWITCHES:
        alone = train(name, "alone")
        assert stability(alone.metrics).any(), name
        for shadow in LAYOUTS:
            found = distsgda.load(spread / shadow / name)
            assert_same_metrics(found.metrics, alone.metrics)
            torch.testing.assert_close(found.tensors, alone.tensors, rtol=0, atol=1e-9, msg=name)


@pytest.mark.parametrize("name", SWITCHES)
def test_a_resumed_run_is_exact(name):
    train(name, "resumed", rounds=2, engine="loop")
    resumed, whole = (train(name, out, engine="loop").folder for out in ("resumed", "whole"))
    for file in ("metrics.csv", "aggregate.csv", "model.safetensors"):
        assert (resumed / file).read_bytes() == (whole / file).read_bytes(), file


@pytest.mark.parametrize("name", SWITCHES)
def test_twins_on_the_same_data_stay_exactly_equal(name):
    metrics = train(name, "null", perturb="none", dtype="float32").metrics
    assert metrics["distance_from_start"].min() > 0
    assert stability(metrics).size and not stability(metrics).any()


def test_the_table_has_every_setting_and_every_option():
    rows = [BASE | row for row in SWITCHES.values()]
    assert {key for row in rows for key in row} >= asdict(Config()).keys() - INCIDENTAL
    defaults = {"sgda", "fixed", "none", "digits"}
    need_files = {"custom", "file", "mnist", "w5a", "adult"}
    for group in GROUPS:
        values = [row.get(group) for row in rows]
        used = {v.get("name") if isinstance(v, dict) else str(v) for v in values}
        assert used >= set(options(group)) - defaults - need_files, group
