"""Write a folder's figures, and the page that holds them all."""

import base64
import re
import warnings
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style

from distsgda.errors import InputError
from distsgda.report import curve_figures, labels, level_figures, setup_figures
from distsgda.report.run_figures import run_curves
from distsgda.report.style import STYLE, Exhibit
from distsgda.runs.files import replacing, writing
from distsgda.runs.folder import RunFolder
from distsgda.runs.tables import AGGREGATE, METRICS
from distsgda.studies.comparison import Part
from distsgda.studies.manifest import MANIFEST
from distsgda.studies.outcome import Study
from distsgda.studies.record import Record

PIXELS_PER_INCH = 128
"""On the page, so that all figures have one size of type."""


def write_report(folder: Path) -> Path:
    RunFolder(folder).refuse_links()
    if (folder / MANIFEST).exists():
        study = Study(folder)
        study.write_tables()
        return write_study_report(study)
    record = Record(folder)
    if not record.summary:
        raise InputError(f"{folder} is no run or study: it has no summary.json or {MANIFEST}.")
    for name in (METRICS, AGGREGATE) if record.status == "finished" else ():
        RunFolder(folder).table(name, record.summary["round"])
    if not (folder / AGGREGATE).exists() or record.table.empty:
        raise InputError(f"{folder} holds no round yet: try again once the run has made one.")
    exhibits = chain(
        run_curves(record),
        setup_figures.pictures(
            {"": record}, "*.png", "Drawn by the worker average of replicate 0."
        ),
    )
    setup = chain(setup_figures.graphs([record]), setup_figures.label_mixes([record]))
    figures = {"figures": _saved(exhibits, folder, ""), "setup": _saved(setup, folder, "")}
    return _write_page(folder, "run", record=record, name=folder.resolve().name, **figures)


def write_study_report(study: Study) -> Path:
    figures = []
    for number, part in enumerate(study.parts, start=1):
        words = re.findall("[a-z0-9]+", part.section.title.lower())[:6]
        prefix = "-".join([str(number), *words, ""]) if len(study.parts) > 1 else ""
        figures.append(_saved(_exhibits(part), study.folder, prefix))
    records = [record for part in study.parts for record in part.records]
    setup = chain(setup_figures.graphs(records), setup_figures.label_mixes(records))
    return _write_page(
        study.folder, "study", study=study, figures=figures, setup=_saved(setup, study.folder, "")
    )


def _exhibits(part: Part) -> Iterator[Exhibit]:
    if not part.metrics:
        return
    yield from level_figures.frontier(part)
    yield from curve_figures.players(part)
    yield from curve_figures.curves(part)
    yield from level_figures.final_values(part)
    levels = {
        f"{sweep.factor} = {level.label}".replace("topology = ", ""): level.records[0]
        for sweep, levels in part.sweeps
        for level in levels
        if level.records
    }
    caption = "What the worker average of replicate 0 draws on S at the end."
    yield from setup_figures.pictures(levels, "*.S.png", caption)


def _saved(exhibits: Iterable[Exhibit], folder: Path, prefix: str) -> list[dict[str, Any]]:
    """Draws and saves the figures one at a time, and returns what the page needs of each."""
    shown, directory = [], folder / "figures"
    with writing(directory):
        directory.mkdir(exist_ok=True)
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for exhibit in exhibits:
            stem = directory / (prefix + exhibit.name)
            exhibit.save(stem)
            shown.append(
                {
                    "name": stem.name,
                    "caption": exhibit.caption,
                    "width": round(exhibit.figure.get_figwidth() * PIXELS_PER_INCH),
                    "png": base64.b64encode(stem.with_suffix(".png").read_bytes()).decode(),
                }
            )
    return shown


def _write_page(folder: Path, kind: str, **content: Any) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("distsgda.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": labels.number, "metric": labels.metric_label}
    page = templates.get_template(f"{kind}.jinja").render(version=version("distsgda"), **content)
    path = folder / "report.html"
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path
