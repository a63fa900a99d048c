"""`distsgda.study`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any

from distsgda.config import Config, from_keywords
from distsgda.config.isolation import restoring_import_path
from distsgda.config.schema import listed
from distsgda.distributed.world import WorldGroup
from distsgda.engine.probe import changed_entry
from distsgda.errors import InputError
from distsgda.problems.problem import Problem
from distsgda.runs.folder import RunFolder
from distsgda.studies.display import StudyDisplay
from distsgda.studies.expansion import Expansion
from distsgda.studies.hosting import count_processes, memory_share, share_start, study_folder
from distsgda.studies.manifest import setting_folder
from distsgda.studies.metrics import require_minimised_metrics
from distsgda.studies.outcome import Study
from distsgda.studies.plan import Plan, make_plan
from distsgda.studies.pool import Children, Pool, ThisProcess
from distsgda.studies.scheduling import train_all
from distsgda.studies.settings import Setting, check_setting


def study(
    subject: str | PathLike[str] | Problem | Callable[..., Problem] | None = None,
    /,
    *,
    vary: Mapping[str, Any] | None = None,
    design: str | None = None,
    metrics: Sequence[str] | None = None,
    tune: Mapping[str, Any] | None = None,
    minimise: str | None = None,
    jobs: int | None = None,
    out: str | PathLike[str] | None = None,
    report: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Train many settings on all cores, or on all ranks under torchrun, and compare them.

    Args:
        subject: A named study, the path of a study's YAML file, or your own problem.
        vary: For each factor, a key's values or named bundles of settings, as in
            `{"lr": [0.03, 0.1], "method": {"plain": {}, "tracked": {"correction": "tracking"}}}`.
        design: `grid`, or `one_at_a_time` around the base setting.
        metrics: The metrics to draw and to give verdicts on.
        tune: One key's candidates. Each setting counts at the one with the least `minimise`.
        jobs: Settings that train at once on each rank. By default they fill the cores; 0 trains
            them in this process.
        out: The study's folder. Settings that have ended there are not trained again.
        report: Whether to write `report.html` and the figures.
        **settings: What `distsgda.train` takes, held in every setting; also `total_steps` or
            `total_gradients`, in place of `rounds`.

    Raises:
        InputError: Before any training, if some setting cannot be used.
        Interrupted: On Ctrl-C or SIGTERM, once the running settings are saved.
    """
    source = subject if isinstance(subject, str | PathLike) else None
    if subject is not None and source is None:
        settings["problem"] = subject
    options = {"design": design, "metrics": listed(metrics), "tune": tune, "minimise": minimise}
    plan = make_plan(source, settings, vary or {}, {k: v for k, v in options.items() if v})
    common = _common_settings(plan)
    with (
        restoring_import_path(),
        closing(WorldGroup(common.timeout)) as world,
        ExitStack() as cleanup,
    ):
        display = StudyDisplay(shown=progress and world.rank == 0)
        with world.sharing_errors():
            folder = _train(plan, common, jobs, out, world, display, cleanup)
        # The other ranks do not wait for the report, which may take longer than their timeout.
        result = Study(folder)
        if world.rank == 0:
            result.write_tables()
            if report:
                from distsgda.report.writing import write_study_report

                write_study_report(result)
            display.conclude(result, report)
        return result


def _common_settings(plan: Plan) -> Config:
    """The settings that say how the study runs, and not what it trains."""
    base = plan.parts[0].settings
    return from_keywords({k: base[k] for k in ("timeout", "threads", "device") if k in base})


def _train(
    plan: Plan,
    common: Config,
    jobs: int | None,
    out: str | PathLike[str] | None,
    world: WorldGroup,
    display: StudyDisplay,
    cleanup: ExitStack,
) -> Path:
    threads, on_cpu = common.threads or 1, common.device == "cpu"
    processes = count_processes(jobs, plan.count, threads, on_cpu, world)
    neighbours = max(processes, 1) * len(world.local_ranks)
    share_start(plan, world)
    pool: Pool = Children(processes, threads) if processes else ThisProcess()
    with closing(pool):
        display.text.show({"study": plan.title})
        limit = {"memory_gb": memory_share(neighbours)} if on_cpu and neighbours > 1 else {}
        earlier = sorted(Path(out).expanduser().glob("settings/*")) if out else []
        expansion = Expansion(plan, lambda settings: check_setting(limit | settings), earlier)
        require_minimised_metrics(expansion)
        folder = cleanup.enter_context(study_folder(plan, expansion, out, world))
        left = _left_to_train(expansion, folder, world)
        display.begin(len(expansion.settings), len(left), sum(world.gather(pool.size)), folder)
        with display.following(folder, left):
            train_all(left, folder, pool, world, display)
    return folder


def _left_to_train(expansion: Expansion, folder: Path, world: WorldGroup) -> dict[str, Setting]:
    """Longest first, so that no process is left with a long one at the end."""
    settings = list(expansion.settings.values())
    # A script may well hold values of its own rank, so rank 0's code stands for all.
    identities = world.gather(
        [[s.identity | {"code": None}, s.job.config.rounds] for s in settings]
    )
    if any(theirs != identities[0] for theirs in identities):
        raise InputError("The ranks differ in their settings or data: start them all alike.")
    named = dict(zip(world.gather(list(expansion.settings))[0], settings, strict=True))
    left = [n for n in named if not _has_ended(named[n], setting_folder(folder, n))]
    left.sort(key=lambda name: -named[name].cost)
    return {name: named[name] for name in world.gather(left)[0]}


def _has_ended(setting: Setting, folder: Path) -> bool:
    """Whether today's code is known to give the folder's numbers. If not, the run looks closer."""
    summary = RunFolder(folder).summary()
    if summary is None or summary["status"] not in ("finished", "diverged"):
        return False
    is_whole = summary["status"] == "diverged" or RunFolder(folder).has_result(summary["round"])
    return is_whole and "probe" in summary and not changed_entry(summary["probe"], setting.probe)
