from pathlib import Path

import pytest
from support import command

import distsgda
from distsgda.cli.bounds import main
from distsgda.errors import InputError

BARE = ["G=2", "L=1", "mu=0.5", "Bx=1", "By=1", "samples_per_worker=100"]


def row(text, start):
    return next(line for line in text.splitlines() if line.startswith(start)).split()


def test_bare_constants_give_the_reference_values():
    settings = ["workers=4", "rounds=10", "local_steps=5", "lr=0.05", "lambda=0.5"]
    done = command("bounds", *BARE, *settings)
    assert done.returncode == 0, done.stderr
    assert row(done.stdout, "stability/argument")[1] == "0.05855"
    assert row(done.stdout, "Theorem 2(i)")[3:] == ["35.7", "holds"]
    assert float(row(done.stdout, "least risk")[-1]) < float(row(done.stdout, "your settings")[-1])
    assert "Remark 8" in done.stdout


def test_it_trains_nothing_and_prints_what_a_run_logs(capsys):
    settings = {"problem": "quadratic", "topology": "ring", "rounds": 5, "batch_size": 3}
    main([f"{key}={value}" for key, value in settings.items()])
    assert not list(Path().iterdir())
    text, logged = capsys.readouterr().out, distsgda.train(**settings).summary["metrics"]
    assert row(text, "stability/argument")[1] == f"{logged['bound/argument']:.4g}"
    assert row(text, "consensus")[1] == f"{logged['bound/consensus']:.4g}"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "No proved bound applies: they need a bounded domain"),
        ([*BARE, "algorithm=extragradient"], "No proved bound applies"),
        ([*BARE, "topology=matching"], "Left out: consensus"),
        (["problem=quadratic", "problem.mu=-1", "lr=0.5"], "says nothing"),
        (["problem=pl_quadratic", "schedule=decay", "lr=4"], "Theorem 7"),
        (["problem.radius=1"], "least risk bound"),
        (["--help"], "Trains nothing"),
    ],
)
def test_what_it_says(arguments, expected, capsys):
    main(arguments)
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["G=2"], "also need L, Bx, By"),
        (BARE[:-1], "samples_per_worker"),
        (["problem=quadratic", "mu=0"], "problem.mu=0"),
        ([*BARE, "rho=much"], "must be a number"),
        ([*BARE, "lambda=1"], "below 1"),
        ([*BARE, "lambda=0.5", "topology=ring"], "one or the other"),
        ([*BARE, "rounds=1000000000"], "at most 10,000,000"),
        (["round=3"], "Did you mean rounds"),
    ],
)
def test_what_it_refuses(arguments, message):
    with pytest.raises(InputError, match=message):
        main(arguments)
