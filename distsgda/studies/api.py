"""`distsgda.study`: check the settings, claim the folder, train what is left, and report."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from distsgda.config import Config, from_keywords
from distsgda.config.isolation import restoring_import_path
from distsgda.config.schema import listed
from distsgda.distributed.world import WorldGroup
from distsgda.engine.probe import changed_entry
from distsgda.errors import InputError
from distsgda.problems.problem import Problem
from distsgda.runs.folder import RunFolder
from distsgda.studies.console import StudyConsole
from distsgda.studies.expansion import (
    Expansion,
    Setting,
    check_setting,
    digest_of,
    require_minimised_metrics,
)
from distsgda.studies.manifest import MANIFEST, Manifest, setting_folder
from distsgda.studies.outcome import Study
from distsgda.studies.scheduling import (
    InlinePool,
    ProcessPool,
    count_processes,
    memory_share,
    train_all,
)
from distsgda.studies.spec import StudySpec, make_spec
from distsgda.training.placement import RUNS, hosts_apart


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
        progress: Whether to print the progress and the closing table.
        **settings: What `distsgda.train` takes, held in every setting; also `total_steps` or
            `total_gradients`, in place of `rounds`.

    Returns:
        The study, with its `results` and `effects` tables.

    Raises:
        InputError: Before any training, if some setting cannot be used.
        Interrupted: On Ctrl-C or SIGTERM, once the running settings are saved.

    Example:
        >>> small = {"problem": "quadratic", "rounds": 2, "report": False, "progress": False}
        >>> distsgda.study(vary={"lr": [0.01, 0.1]}, jobs=0, **small).effects["verdict"][0]
        'rises'
    """
    source = subject if isinstance(subject, str | PathLike) else None
    if subject is not None and source is None:
        settings["problem"] = subject
    options = {"design": design, "metrics": listed(metrics), "tune": tune, "minimise": minimise}
    spec = make_spec(source, settings, vary or {}, {k: v for k, v in options.items() if v})
    base = spec.parts[0].settings  # These keys say how the study runs, and not what it trains.
    common = from_keywords({k: base[k] for k in ("timeout", "threads", "device") if k in base})
    with (
        restoring_import_path(),
        closing(WorldGroup(common.timeout)) as world,
        ExitStack() as cleanup,
    ):
        console = StudyConsole(shown=progress and world.rank == 0)
        with world.sharing_errors():
            folder = _train(spec, common, jobs, out, world, console, cleanup)
        # The other ranks do not wait for the report, which may take longer than their timeout.
        result = Study(folder)
        if world.rank == 0:
            result.write_tables()
            if report:
                from distsgda.report.writing import write_study_report

                write_study_report(result)
            console.conclude(result, report)
        return result


def _train(
    spec: StudySpec,
    common: Config,
    jobs: int | None,
    out: str | PathLike[str] | None,
    world: WorldGroup,
    console: StudyConsole,
    cleanup: ExitStack,
) -> Path:
    threads, on_cpu = common.threads or 1, common.device == "cpu"
    processes = count_processes(jobs, spec.count, threads, on_cpu, world)
    runs_on_host = max(processes, 1) * len(world.local_ranks)
    _share_start(spec, world)
    pool = ProcessPool(processes, threads) if processes else InlinePool()
    with closing(pool):
        console.text.show({"study": spec.title})
        limit = {"memory_gb": memory_share(runs_on_host)} if on_cpu and runs_on_host > 1 else {}
        earlier = sorted(Path(out).expanduser().glob("settings/*")) if out else []
        expansion = Expansion(spec, lambda settings: check_setting(limit | settings), earlier)
        require_minimised_metrics(expansion)
        folder = Path(world.gather(str(_folder_path(spec, expansion, out)))[0])
        files = RunFolder(folder)
        cleanup.callback(files.release)
        _claim(files, expansion, world)
        left = _left_to_train(expansion, folder, world)
        console.begin(len(expansion.settings), len(left), sum(world.gather(pool.size)), folder)
        with console.following(folder, left):
            train_all(left, folder, pool, world, console)
    return folder


def _left_to_train(expansion: Expansion, folder: Path, world: WorldGroup) -> dict[str, Setting]:
    """The unfinished settings, longest first, so that no process ends on a long one."""
    settings = list(expansion.settings.values())
    # A script may well hold values of its own rank, so rank 0's code stands for all.
    identities = world.gather(
        [[s.identity | {"code": None}, s.arguments.config.rounds] for s in settings]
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


def _share_start(spec: StudySpec, world: WorldGroup) -> None:
    """Give all ranks rank 0's initial weights, since each rank's script drew its own."""
    for part in spec.parts if world.size > 1 else ():
        levels = [level for factor in part.factors for level in factor.levels.values()]
        for settings in (part.settings, *levels):
            if isinstance(problem := settings.get("problem"), Problem):
                x, y = copy.deepcopy((problem.x, problem.y))
                for player in (x, y):
                    tensors = player.state_dict() if isinstance(player, nn.Module) else player
                    world.broadcast([tensor.detach() for tensor in tensors.values()])
                settings["problem"] = replace(problem, x=x, y=y)


def _claim(folder: RunFolder, expansion: Expansion, world: WorldGroup) -> None:
    """Lock the folder, and write the study's manifest into it."""
    if world.rank == 0:
        if not folder.is_unused() and not (folder.path / MANIFEST).exists():
            raise InputError(f"{folder.path} exists and is no study: choose another out=.")
        _require_extension(folder.path, expansion)
        folder.claim()
    if apart := hosts_apart(folder, world):
        raise InputError(
            f"Rank {apart[0]} does not see {folder.path}, and a study's ranks write there "
            "together: choose an out= on a shared file system."
        )
    if world.rank == 0:
        expansion.manifest.write(folder.path)


def _require_extension(folder: Path, expansion: Expansion) -> None:
    """A study may grow in its folder, but its tables may not lose a setting."""
    earlier = Manifest.read(folder).settings if (folder / MANIFEST).exists() else {}
    lost = earlier.keys() - expansion.settings.keys()
    if any(setting.arguments.has_user_code for setting in expansion.settings.values()):
        # A name has the code's digest, which may change with a release. It counts once trained.
        slugs = {name.rpartition("-")[0] for name in expansion.settings}
        waiting = {name for name in lost if RunFolder(setting_folder(folder, name)).is_unused()}
        lost -= {name for name in waiting if name.rpartition("-")[0] in slugs}
    if lost:
        raise InputError(
            f"{folder} holds a different study, whose run {min(lost)} has other settings, "
            "data or code than any of this one's: choose another out=."
        )


def _folder_path(spec: StudySpec, expansion: Expansion, out: Any) -> Path:
    if out:
        return Path(str(out)).expanduser()
    name = f"{spec.name}-{digest_of(list(expansion.settings))}"
    each = (setting.arguments for setting in expansion.settings.values())
    if not any(arguments.has_user_code or arguments.callbacks for arguments in each):
        return RUNS / name
    # Users edit their code between studies, so each gets a fresh folder, as their runs do.
    name += "-callbacks" * any(s.arguments.callbacks for s in expansion.settings.values())
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(RUNS / free for free in names if not (RUNS / free).exists())
