"""Hand settings to whichever process is free, on any rank.

Ranks only supervise their pools. They meet several times a second, and each works out the same
assignment from the same news. So a long setting trips no timeout, and a dead rank shows at once.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from distsgda import errors
from distsgda.distributed.world import WorldGroup
from distsgda.studies.display import StudyDisplay
from distsgda.studies.manifest import setting_folder
from distsgda.studies.pool import Pool
from distsgda.studies.settings import Setting
from distsgda.training.global_state import stop_requests
from distsgda.training.setup import TrainingArguments

TICK_SECONDS = 0.1


def train_all(
    settings: Mapping[str, Setting],
    folder: Path,
    pool: Pool,
    world: WorldGroup,
    display: StudyDisplay,
) -> None:
    """Train the settings in order. After a signal or a failure, the running ones are saved."""
    waiting, free = deque(settings), world.gather(pool.size)
    running: set[str] = set()
    failure: errors.DistsgdaError | None = None
    interrupted: errors.DistsgdaError = errors.Interrupted(
        f"The study was stopped. The same command, with out={folder}, continues it."
    )
    with stop_requests() as stop:
        while running or (waiting and not failure):
            while waiting and any(free) and not failure:
                name, rank = waiting.popleft(), free.index(max(free))
                free[rank] -= 1
                running.add(name)
                if rank == world.rank:
                    pool.start(name, _placed(settings[name].job, setting_folder(folder, name)))
            news = world.gather(
                [pool.collect(TICK_SECONDS), stop.is_set() or display.text.is_closed]
            )
            failures = [interrupted for _, stopped in news if stopped]
            for rank, (outcomes, _) in enumerate(news):
                for name, (status, message) in outcomes.items():
                    free[rank] += 1
                    running.remove(name)
                    if status in ("finished", "diverged"):
                        display.ended(name, status)
                    elif status == "interrupted":
                        failures.append(interrupted)
                    else:
                        kind = getattr(errors, status, errors.ChildError)
                        failures.append(kind(f"The setting {name} failed. {message}"))
            if failures and not failure:
                failure = failures[0]
                pool.interrupt()
            display.follow(running)
    if failure:
        failure.on_every_rank = True
        raise failure


def _placed(job: TrainingArguments, folder: Path) -> TrainingArguments:
    return replace(job, config=replace(job.config, out=str(folder)))
