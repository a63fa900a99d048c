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
from distsgda.report import study_figures
from distsgda.report.charts import STYLE, ReportFigure, metric_label, number
from distsgda.report.run_figures import graphs, label_mixes, pictures, run_curves
from distsgda.runs.files import replacing, writing
from distsgda.runs.folder import RunFolder
from distsgda.studies.comparison import PartAnalysis
from distsgda.studies.manifest import MANIFEST
from distsgda.studies.outcome import Study
from distsgda.studies.record import Record

PIXELS_PER_INCH = 128
"""On the page, so that all figures have one size of type."""


def write_report(folder: Path) -> Path:
    """Write `report.html` and the figures of a run's or a study's folder."""
    RunFolder(folder).refuse_links()
    if (folder / MANIFEST).exists():
        study = Study(folder)
        study.write_tables()
        return write_study_report(study)
    record = Record(folder)
    if not record.summary:
        raise InputError(f"{folder} is no run or study: it has no summary.json or {MANIFEST}.")
    if record.table.empty:
        raise InputError(f"{folder} holds no round yet: try again once the run has made one.")
    caption = "Drawn by the worker average of replicate 0."
    drawn = chain(run_curves(record), pictures({"": record}, "*.png", caption))
    figures = {"figures": _saved(drawn, folder, ""), "setup": _setup_figures([record], folder)}
    return _write_page(folder, "run", record=record, name=folder.resolve().name, **figures)


def write_study_report(study: Study) -> Path:
    """Write a study's figures and report.html, and return the page's path."""
    figures = []
    for index, part in enumerate(study.parts, start=1):
        words = re.findall("[a-z0-9]+", part.section.title.lower())[:6]
        prefix = "-".join([str(index), *words, ""]) if len(study.parts) > 1 else ""
        figures.append(_saved(_part_figures(part), study.folder, prefix))
    records = [record for part in study.parts for record in part.records]
    setup = _setup_figures(records, study.folder)
    return _write_page(study.folder, "study", study=study, figures=figures, setup=setup)


def _setup_figures(records: list[Record], folder: Path) -> list[dict[str, Any]]:
    return _saved(chain(graphs(records), label_mixes(records)), folder, "")


def _part_figures(part: PartAnalysis) -> Iterator[ReportFigure]:
    if not part.metrics:
        return
    yield from study_figures.frontier(part)
    yield from study_figures.players(part)
    yield from study_figures.curves(part)
    yield from study_figures.final_values(part)
    levels = {
        f"{sweep.factor} = {level.label}".replace("topology = ", ""): level.records[0]
        for sweep, levels in part.sweeps
        for level in levels
        if level.records
    }
    caption = "What the worker average of replicate 0 draws on S at the end."
    yield from pictures(levels, "*.S.png", caption)


def _saved(figures: Iterable[ReportFigure], folder: Path, prefix: str) -> list[dict[str, Any]]:
    """Draws and saves the figures one at a time, and returns what the page needs of each."""
    shown, directory = [], folder / "figures"
    with writing(directory):
        directory.mkdir(exist_ok=True)
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for each in figures:
            stem = directory / (prefix + each.name)
            each.save(stem)
            shown.append(
                {
                    "name": stem.name,
                    "caption": each.caption,
                    "width": round(each.figure.get_figwidth() * PIXELS_PER_INCH),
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
    templates.filters |= {"number": number, "metric": metric_label}
    page = templates.get_template(f"{kind}.jinja").render(version=version("distsgda"), **content)
    path = folder / "report.html"
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path
