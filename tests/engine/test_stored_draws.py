"""A stored run goes on with the kind of draws that it began with, or not at all."""

import json
from pathlib import Path

import model_zoo as zoo
import pytest
import torch

from distsgda import InputError
from distsgda.engine.probe import KEYED
from distsgda.engine.trial import Trial

SETTINGS = {"checkpoints": True, "out": "run"}


@pytest.mark.parametrize("has_probe", [True, False])
def test_a_run_from_before_keyed_draws_goes_on_in_the_loop(has_probe, monkeypatch):
    problem = zoo.build(zoo.dropout)
    with monkeypatch.context() as patch:
        patch.setattr(Trial, "_try_keys", lambda *given: None)
        whole = zoo.train(problem, rounds=4, engine="loop")
        summary = zoo.train(problem, **SETTINGS, engine="loop").summary
    del (summary["probe"] if has_probe else summary)[KEYED if has_probe else "probe"]
    Path("run/summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="began with the loop's draws"):
        zoo.train(problem, **SETTINGS, rounds=3, engine="vectorised")
    for rounds in (3, 4):
        found = zoo.train(problem, **SETTINGS, rounds=rounds)
    torch.testing.assert_close(found.tensors, whole.tensors, rtol=0, atol=0)


def test_a_run_that_can_no_longer_draw_by_key_is_refused_even_if_its_first_steps_agree(monkeypatch):
    problem = zoo.against_linear(zoo.mlp(torch.nn.Dropout(1e-12)))
    zoo.train(problem, **SETTINGS)
    monkeypatch.setattr(Trial, "_try_keys", lambda *given: "torch could not transform it")
    with pytest.raises(InputError, match=KEYED):
        zoo.train(problem, **SETTINGS, rounds=3)
