"""`distsgda bounds`: what is proved about a setting, what the paper prints, and advice."""

import inspect
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from distsgda.config import Config, compose
from distsgda.config.isolation import restoring_import_path
from distsgda.config.schema import ReplicatesConfig
from distsgda.errors import InputError
from distsgda.theory import Constants, Plan, advice, printed, proved

if TYPE_CHECKING:
    from distsgda.metrics.bounds import Coverage

HELP = """\
Print the proved bounds for a setting, the paper's formulas beside them, and advice. Trains nothing.

It takes the keys of `distsgda train`:

  distsgda bounds problem=quadratic rounds=1000
  distsgda bounds data=w5a problem.radius=2 topology=ring workers=16

or constants in place of a problem and its data:

  distsgda bounds G=2 L=1 mu=0.5 Bx=1 By=1 samples_per_worker=100 lr=0.05 lambda=0.5

G, L, Bx, By and samples_per_worker are needed. mu (by default -L), mu_y, Gamma, M and rho sharpen
the bounds, and lambda stands in for a topology. docs/theory.md defines them."""

MOST_STEPS, MOST_STEPS_FOR_ADVICE = 10**7, 10**6
_BARE = (*inspect.signature(Constants).parameters, "lambda")


@restoring_import_path()
def main(arguments: list[str]) -> None:
    """Print the bounds for the settings or constants in these arguments."""
    if {"--help", "-h"} & set(arguments):
        print(HELP)
        return
    pairs = [item.partition("=") for item in arguments]
    bare = {key: value for key, equals, value in pairs if equals and key in _BARE}
    overrides = ["".join(pair) for pair in pairs if pair[0] not in bare]
    config = compose(overrides)
    if config.rounds * config.local_steps > MOST_STEPS:
        raise InputError(
            f"Bounds take every step in turn: use at most {MOST_STEPS:,} steps in all."
        )
    coverage = _of_constants(bare, config, overrides) if bare else _of_problem(config)
    console = Console(markup=False, highlight=False, emoji=False)
    if coverage.constants is None or coverage.unmet:
        console.print(f"No proved bound applies: {'; '.join(coverage.unmet)}.")
    else:
        _report(console, coverage.constants, coverage)


def _of_problem(config: Config) -> "Coverage":
    from distsgda.distributed.world import WorldGroup
    from distsgda.training.setup import TrainingArguments, set_up

    arguments = TrainingArguments(replace(config, replicates=ReplicatesConfig(), device="cpu"))
    with closing(WorldGroup(config.timeout, alone=True)) as world:
        return set_up(arguments, world).coverage()


def _of_constants(bare: dict[str, str], config: Config, overrides: list[str]) -> "Coverage":
    from distsgda import algorithms, topology
    from distsgda.config.building import builder_for
    from distsgda.data.facts import DataFacts
    from distsgda.distributed.layout import DEFAULT_WORKERS
    from distsgda.metrics.bounds import Coverage, plan_of, unmet_by_method
    from distsgda.problems.catalogue import default_lr

    if any(item.startswith(("problem", "data")) for item in overrides):
        raise InputError(
            f"{min(bare)} is a bare constant, which cannot go with problem or data: "
            "give one or the other. A problem's own options are set as in problem.mu=0."
        )
    if "lambda" in bare and (config.topology.name != "complete" or config.participation < 1):
        raise InputError("lambda stands in for topology and participation: give one or the other.")
    missing = [name for name in ("G", "L", "Bx", "By") if name not in bare]
    missing += ["samples_per_worker"] * (config.samples_per_worker is None)
    if missing or config.samples_per_worker is None:
        raise InputError(f"Bare constants also need {', '.join(missing)}.")
    try:
        numbers = {name: float(text) for name, text in bare.items()}
    except ValueError as error:
        raise InputError(f"Each constant must be a number: {error}.") from error
    workers = config.workers or topology.count_workers(config.topology) or DEFAULT_WORKERS
    network = topology.build(config.topology, workers, config.participation, config.seed)
    samples = config.samples_per_worker
    if config.lr is None:
        config = replace(config, lr=default_lr(config, DataFacts()))
    plan = plan_of(config, network, samples)
    if not 0 <= (spectral := numbers.pop("lambda", 0.0)) < 1:
        raise InputError(f"lambda={spectral} is not allowed: use at least 0 and below 1.")
    rule = builder_for("algorithm", config.algorithm, algorithms.BUILT_IN)()
    return Coverage(
        Constants(**numbers),
        replace(plan, spectral=max(spectral, plan.spectral)),
        unmet=tuple(unmet_by_method(config, rule)),
        fresh_samples=True,
        static_graph=network.is_static,
    )


def _report(console: Console, constants: Constants, coverage: "Coverage") -> None:
    plan = coverage.plan
    graph = f"λ={plan.spectral:.4g}" if coverage.static_graph else "a changing graph"
    console.print(" ".join(f"{name}={value:.4g}" for name, value in asdict(constants).items()))
    console.print(
        f"m={plan.workers} n={plan.samples_per_worker} T={plan.rounds} K={plan.local_steps} "
        f"lr={plan.lr:g}, {_schedule(plan)}, {graph}"
    )
    bounds = proved.bounds(constants, plan)
    unmet = {metric: condition for metric in bounds if (condition := coverage.unmet_for(metric))}
    bounds = {metric: bound for metric, bound in bounds.items() if metric not in unmet}
    rows = (
        (b.metric, f"{b.value:.4g}", f"{b.ceiling:.4g}", "says nothing" * b.says_nothing)
        for b in bounds.values()
    )
    _table(console, "Proved, in expectation", ("metric", "bound", "ceiling", ""), rows)
    for condition in dict.fromkeys(unmet.values()):
        console.print(f"Left out: {condition}.")

    claims = [
        (each.name, each.metric, f"{value:.4g}", _status(each, value, bounds))
        for each, value in printed.as_printed(constants, plan)
    ]
    if claims:
        columns = "statement", "metric", "value", "status"
        _table(console, "The paper, as printed (not bounds)", columns, claims)
    _advise(console, constants, coverage)


def _status(statement: printed.Statement, value: float, bounds: dict[str, proved.Bound]) -> str:
    bound = bounds.get(statement.metric)
    in_doubt = statement.status not in (printed.Status.HOLDS, printed.Status.ORDER)
    certified = in_doubt and bound is not None and value >= bound.value
    return statement.status + "; true here" * certified


def _advise(console: Console, constants: Constants, coverage: "Coverage") -> None:
    plan, metric = coverage.plan, "average/risk/weak_pd/population"
    plans = {"your settings": plan} | dict(advice.rules_of_thumb(constants, plan))
    # Advice may take the rows for independent draws, since no measurement is held against it.
    obstacle = replace(coverage, fresh_samples=True).unmet_for(metric)
    if constants.mu < 0:
        obstacle = "the population risk is bounded in advance for convex-concave problems only"
    elif plan.steps > MOST_STEPS_FOR_ADVICE:
        obstacle = f"the search takes runs of at most {MOST_STEPS_FOR_ADVICE:,} steps"
    if obstacle is None:
        plans = {"least risk bound": advice.best_plan(constants, plan).plan} | plans

    def row(name: str, option: Plan) -> tuple[str, ...]:
        bounds = proved.bounds(constants, option)
        shown = ["stability/argument", *([] if obstacle else [metric])]
        values = (f"{bounds[m].value:.3g}" + "*" * bounds[m].says_nothing for m in shown)
        return name, f"{option.lr:.3g}", _schedule(option), str(option.local_steps), *values

    columns = "choice", "lr", "schedule", "K", "stability", *([] if obstacle else ["risk"])
    title = f"Advice for {plan.rounds:,} rounds and at most {plan.steps:,} steps"
    rows = [row(name, option) for name, option in plans.items()]
    _table(console, title, columns, rows)
    console.print("Stability is the proved bound on stability/argument.")
    console.print(
        f"No risk is shown: {obstacle}."
        if obstacle
        else f"Risk is that on {metric}, if rows are independent draws."
    )
    if any(cell.endswith("*") for cells in rows for cell in cells):
        console.print("* says nothing: it is not below the ceiling.")


def _schedule(plan: Plan) -> str:
    return "fixed" if plan.is_fixed else f"α={plan.alpha:g} β={plan.beta:g}"


def _table(
    console: Console, title: str, columns: Iterable[str], rows: Iterable[Iterable[str]]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold", no_wrap=column == "metric")
    for row in rows:
        table.add_row(*row)
    console.print(f"\n{title}", style="bold")
    console.print(table)
