"""Studies: many runs, and the effect of each factor on their metrics."""

from importlib.resources import files
from pathlib import Path


def named_studies() -> dict[str, Path]:
    """The files in `conf/study/` by name. It is here so that `--help` needs no torch."""
    folder = Path(str(files("distsgda.conf"))) / "study"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
