"""`distsgda study`: turns the command line into the keywords of `distsgda.study`."""

from typing import Any

from distsgda.errors import InputError
from distsgda.studies import named_studies

USAGE = """\
Train many settings on all cores, and report how each factor matters.

usage: distsgda study [NAME | FILE.yaml] [key=value ...] [key=a,b,c ...]

  distsgda study quick
  distsgda study data=w5a lr=0.03,0.1,0.3 topology=ring,star
  distsgda study local_steps=1,10,50 total_steps=2000
  torchrun --standalone --nproc-per-node 8 -m distsgda study paper_gan

Named studies: {names}

key=a,b,c varies a key of `distsgda train`, and key=value holds it in every setting. Also:

  design=grid           every combination; or one_at_a_time, around the base setting
  total_steps=N         rounds = N / local_steps, so that K varies at equal work
  total_gradients=N     the same, counting each rule's gradient evaluations
  tune.lr=a,b,c         try these in every setting, and keep the one with ...
  minimise=METRIC       ... the least of this metric
  metrics=[A,B]         the metrics to draw and to give verdicts on
  jobs=N                settings that train at once; by default they fill the cores
  out=FOLDER            settings that have ended there are not trained again
  report=false          write the tables alone

A study has 8 data constructions x 2 seeds, unless replicates.datasets and replicates.seeds say
otherwise. If it is stopped, the same command continues it."""
OPTIONS = ("design", "minimise", "jobs", "out", "report", "progress")


def main(arguments: list[str]) -> None:
    """Run `distsgda study`."""
    if not arguments or {"--help", "-h"} & set(arguments):
        print(USAGE.format(names=", ".join(named_studies())))
        return
    source = None if "=" in arguments[0] else arguments[0]
    keywords = _keywords(arguments[source is not None :])
    # Imported late, so that --help and a mistyped list do not wait for torch.
    from distsgda.studies.api import study

    study(source, **keywords)


def _keywords(overrides: list[str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {"vary": {}, "tune": {}}
    for text in overrides:
        key, values, is_list = _parsed(text)
        if key in ("vary", "tune") or (is_list and key in OPTIONS):
            raise InputError(f"{text} is not allowed: `distsgda study --help` shows the forms.")
        if key.startswith("tune."):
            keywords["tune"][key.removeprefix("tune.")] = values
        elif is_list and key != "metrics":
            keywords["vary"][key] = values
        else:
            keywords[key] = values if is_list else values[0]
    return keywords


def _parsed(text: str) -> tuple[str, list[Any], bool]:
    """An override's key, values and whether it is a sweep, by Hydra's grammar as in `train`."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    from distsgda.config.limits import MOST_SETTINGS, count_values

    try:
        [override] = OverridesParser.create().parse_overrides([text])
        if override.is_sweep_override():
            count_values(override, MOST_SETTINGS)
            return override.key_or_group, [_plain(v) for v in override.sweep_iterator()], True
    except HydraException as error:
        raise InputError(
            f"{text} cannot be read: write key=value or key=a,b,c, with the study's name first, "
            "and quote a value that has special characters."
        ) from error
    return override.key_or_group, [override.value()], False


def _plain(value: Any) -> Any:
    """A value without the wrappers that Hydra leaves on a sweep's quoted strings."""
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    return getattr(value, "text", value)
