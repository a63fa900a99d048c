"""Dropout and torch's random functions are drawn by key: alike in every engine, and at random."""

import model_zoo as zoo
import numpy as np
import pytest
import torch
from scipy import stats
from support import assert_same_metrics, stability
from torch import nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

import distsgda
from distsgda import randomness
from distsgda.engine.keyed import KeyedDraws
from distsgda.engine.tracing import Untraceable

COUNT = 100_000
WEIGHTS = torch.tensor([1.0, 0.0, 2.0, 5.0])


def keyed(draw, key=1):
    with KeyedDraws(torch.tensor(key)).applied():
        return draw()


def blank():
    return torch.empty(COUNT)


CONTINUOUS = {
    "rand": lambda: torch.rand(COUNT),
    "rand out": lambda: torch.rand(COUNT, out=blank()),
    "rand_like": lambda: torch.rand_like(blank(), dtype=torch.float64),
    "uniform_": lambda: blank().uniform_(-3, -1),
    "randn": lambda: torch.randn(COUNT // 4, 4),
    "randn_like": lambda: torch.randn_like(blank()),
    "normal_": lambda: blank().normal_(1, 3),
    "normal of numbers": lambda: torch.normal(2, 0.5, (COUNT,)),
    "normal of means": lambda: torch.normal(torch.full((COUNT,), 2.0)),
    "normal of spreads": lambda: torch.normal(1.0, torch.full((COUNT,), 2.0)),
    "log_normal_": lambda: blank().log_normal_(),
    "exponential_": lambda: blank().exponential_(3),
    "cauchy_": lambda: blank().cauchy_(1, 2),
}
DISCRETE = {
    "randint": lambda: torch.randint(5, (COUNT,)),
    "randint from": lambda: torch.randint(-2, 3, (COUNT,), dtype=torch.int32),
    "randint_like": lambda: torch.randint_like(blank(), 2, 6),
    "random_": lambda: blank().random_(3, 7),
    "bernoulli": lambda: torch.bernoulli(torch.full((COUNT,), 0.3)),
    "bernoulli_": lambda: blank().bernoulli_(),
    "rare bernoulli_": lambda: blank().bool().bernoulli_(0.005),
    "bernoulli_ of a tensor": lambda: blank().bernoulli_(torch.tensor(0.8)),
    "dropout": lambda: functional.dropout(torch.ones(COUNT), 0.2),
    "fused dropout": lambda: torch.native_dropout(torch.ones(COUNT), 0.2, True)[0],
    "dropout2d": lambda: functional.dropout2d(torch.ones(COUNT // 4, 4, 1, 1), 0.7),
    "alpha_dropout": lambda: functional.alpha_dropout(torch.ones(COUNT), 0.3, True),
    "randperm": lambda: torch.randperm(COUNT)[: COUNT // 2] // (COUNT // 4),
    "multinomial": lambda: torch.multinomial(WEIGHTS, COUNT, True),
    "multinomial of two": lambda: torch.multinomial(WEIGHTS.expand(COUNT, 4), 2)[:, 1],
}


@pytest.mark.parametrize("name", CONTINUOUS | DISCRETE)
def test_a_keyed_draw_has_the_distribution_of_torchs_own(name):
    draw = (CONTINUOUS | DISCRETE)[name]
    torch.manual_seed(0)
    own, found = draw(), keyed(draw)
    assert (found.shape, found.dtype) == (own.shape, own.dtype)
    assert torch.equal(found, keyed(draw)) and not torch.equal(found, keyed(draw, key=2))
    if name in CONTINUOUS:
        assert stats.ks_2samp(own.flatten(), found.flatten()).pvalue > 1e-3
        return
    (values, counts), (own_values, own_counts) = (
        t.unique(return_counts=True) for t in (found, own)
    )
    torch.testing.assert_close(values, own_values)
    assert stats.chi2_contingency([counts, own_counts]).pvalue > 1e-3


def test_a_gpus_arithmetic_gives_the_cpus_keys():
    keys = randomness.keys(0, randomness.Stream.TORCH, np.arange(100))
    found = randomness.fold_on_device(
        torch.from_numpy(keys.view(np.int64)), torch.arange(100) << 40
    )
    assert (found.numpy().view(np.uint64) == randomness.fold(keys, np.arange(100) << 40)).all()


def test_what_is_asked_of_the_cpu_is_drawn_on_the_runs_device():
    with KeyedDraws(torch.tensor(1, device="meta")).applied():
        assert torch.randn(3).is_meta and torch.bernoulli(torch.ones(3), 0.5).is_meta
        with pytest.raises(Untraceable, match="device"):
            torch.empty(3).uniform_()


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.ones(3, 3).triu(1).bool()},
        {"attn_mask": torch.eye(3), "scale": 2.0},
        {"is_causal": True},
    ],
)
def test_attention_with_dropout_is_torchs_own_with_the_keyed_mask(options):
    given = torch.randn(3, 2, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    own = functional.scaled_dot_product_attention  # A CPU has no fused kernel with dropout.
    options = options | {"dropout_p": 0.4}
    found = keyed(lambda: functional.scaled_dot_product_attention(*given, **options))
    assert torch.equal(found, keyed(lambda: own(*given, **options)))
    with sdpa_kernel([]):  # As on a GPU, torch would not choose the unfused form.
        again = keyed(lambda: functional.scaled_dot_product_attention(*given, **options))
    assert torch.equal(found, again)


class WritesBits(distsgda.Algorithm):
    """Appends two bits to each weight in each step: the field's, taken twice."""

    def step(self, z, state, step):
        return 4 * z + 2 * step.field(z) + step.field(z), state


def test_masks_are_independent_between_replicates_workers_steps_calls_and_entries():
    def loss(x, y, worker):
        masks = [functional.dropout(torch.ones(COUNT)) / 2 for _ in range(2)]
        return (worker.mean(0)[:, None, None] * torch.stack(masks) * x["w"]).sum()

    problem = distsgda.Problem({"w": torch.zeros(2, 2, COUNT)}, {}, loss)
    settings = zoo.SETTINGS | {"algorithm": WritesBits(), "rounds": 1, "topology": "complete"}
    settings |= {"shards": [row.expand(2, 2) for row in torch.eye(2)], "average": False}
    result = distsgda.train(problem, **settings, engine="vectorised", replicates={"seeds": 2})
    assert result.metrics["distance_from_start"].nunique() == 2
    weights = (2 * result.x["w"]).long()
    masks = torch.stack([weights >> bit & 1 for bit in range(4)]).view(16, COUNT).double()
    masks = torch.cat([masks, *(masks[:1].roll(shift, 1) for shift in range(1, 5))])
    limit = 4 / COUNT**0.5
    assert (masks.mean(1) - 0.5).abs().max() < limit / 2
    assert (masks.corrcoef() - torch.eye(len(masks))).abs().max() < limit


def transformer():
    x = zoo.Attending()
    x.layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.3, batch_first=True)
    return zoo.against_linear(x, zoo.on_tokens)


def many_draws():
    def loss(x, y, batch):
        rows = batch["rows"][torch.randperm(len(batch["rows"]))] + torch.empty(16).uniform_(-1, 1)
        rows = rows * torch.bernoulli(rows.sigmoid()) + torch.randint(3, (16,)) + torch.rand(())
        rows = functional.dropout1d(rows.view(-1, 4, 4), 0.3).flatten(1) + torch.randn_like(rows)
        rows = torch.native_dropout(rows, 0.2, True)[0]
        rows = functional.gumbel_softmax(rows) + torch.multinomial(rows.exp(), 1)
        return zoo.versus(x, y, batch | {"rows": rows})

    return zoo.against_linear(zoo.mlp(nn.Dropout(0.2, inplace=True), nn.AlphaDropout(0.1)), loss)


def assert_engines_agree(problem, engines):
    expected = zoo.train(problem, engine="loop")
    for engine in engines:
        found = zoo.train(problem, engine=engine)
        torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=1e-10)
        assert_same_metrics(found.metrics, expected.metrics)
        assert not stability(found.metrics).any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [transformer, many_draws])
def test_every_engine_gets_the_same_draws(kind):
    assert_engines_agree(zoo.build(kind), ["inplace", "vectorised"])


def test_a_float32_lstm_gets_the_same_dropout_between_its_layers():
    def kind():
        x = zoo.Recurrent()
        x.lstm = nn.LSTM(4, 3, num_layers=2, dropout=0.5, batch_first=True)
        return zoo.against_linear(x, zoo.on_tokens)

    problem = zoo.build(kind)
    found, expected = (zoo.train(problem, dtype="float32", engine=e) for e in ("inplace", "loop"))
    torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [zoo.dropout, many_draws])
def test_the_compiled_engine_gets_them_too(kind):
    assert_engines_agree(zoo.build(kind), ["compiled"])


def test_activation_checkpointing_draws_the_same_mask_again():
    def loss(x, y, batch):
        return zoo.versus(lambda rows: checkpoint(x, rows, use_reentrant=False), y, batch)

    problem = zoo.build(zoo.dropout)
    expected = zoo.train(problem, engine="loop").tensors
    problem.loss = loss
    found = zoo.train(problem, engine="vectorised").tensors
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


def test_a_run_with_dropout_goes_on_with_the_same_draws_in_another_engine():
    problem, settings = zoo.build(zoo.dropout), {"checkpoints": True, "out": "run"}
    zoo.train(problem, **settings, rounds=1, engine="loop")
    found = zoo.train(problem, **settings, rounds=3, engine="vectorised").tensors
    torch.testing.assert_close(found, zoo.train(problem, rounds=3).tensors, rtol=0, atol=1e-10)


def fixed_noise():
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return torch.randn(())


@pytest.mark.parametrize(
    ("draw", "reason"),
    [
        (np.random.rand, "with NumPy or Python"),
        (lambda: torch.poisson(torch.ones(())), "with torch's poisson"),
        (fixed_noise, "from a seed that it sets"),
        (lambda: torch.rand(()).item(), "reads the values of tensors"),
    ],
)
def test_dropout_beside_what_no_key_can_serve_runs_in_the_loop(draw, reason, capsys):
    problem = zoo.build(zoo.dropout)
    problem.loss = lambda *given: zoo.versus(*given) * (1 + draw())
    result = zoo.train(problem, progress=True)
    assert result.summary["layout"]["engine"] == "loop"
    assert reason in " ".join("".join(capsys.readouterr()).split())
    assert not stability(result.metrics).any()
