"""The cost model of docs/multi-node.md, against the messages that ranks count as they send them."""

import pytest
from support import on_ranks

import distsgda

WORKERS, ROUNDS = 6, 3
LINKS = {"complete": WORKERS - 1, "ring": WORKERS, "star": WORKERS - 1, "meshgrid": 7}
"""`complete` sums up a tree and sends the average down it."""


def runs():
    settings = {"workers": WORKERS, "rounds": ROUNDS, "local_steps": 1, "checkpoints": False}
    settings |= {"problem": "quadratic", "engine": "loop", "shadow": "inline", "progress": False}
    return {name: distsgda.train(topology=name, out=name, **settings).summary for name in LINKS}


@pytest.mark.slow
def test_each_link_carries_one_model_each_way_for_each_side():
    summaries = on_ranks(WORKERS, runs)[0]
    measuring = {name: s["traffic"]["measuring"]["bytes"] for name, s in summaries.items()}
    for name, summary in summaries.items():
        messages, model = 2 * LINKS[name] * ROUNDS, summary["model_bytes"]
        assert summary["traffic"]["rounds"] == ROUNDS
        assert summary["traffic"]["mixing"] == {
            "messages": 2 * messages,
            "bytes": 2 * messages * model,
        }, name
        # Only on the complete graph does mixing already give the meter its averages.
        averages = 0 if name == "complete" else 3 * (WORKERS - 1) * model * ROUNDS
        assert measuring[name] - measuring["complete"] == averages, name
        assert distsgda.load(name).metrics["bytes_sent"].iloc[-1] == messages * model, name
