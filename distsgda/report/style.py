"""How every figure looks: colours, fonts, labels, numbers and panel grids."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from distsgda.runs.files import replacing

INK, GREY, FAINT, ACCENT = "#20262e", "#7a838e", "#e6e9ed", "#c8452d"
# Okabe and Ito's colours, then some of Paul Tol's: both sets suit colour-blind readers.
PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288"),
    *("#999933", "#882255", "#44aa99", "#20262e", "#aa4499", "#8c8c8c"),
)
DOTS_PER_INCH = 220
STYLE: dict[str, Any] = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # Both ship with matplotlib.
    "font.size": 9,
    "text.parse_math": False,  # Labels hold users' text.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], GREY),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 8),
    **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width"], 0.6),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 2.5),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.titlesize": 9,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.25,
    "legend.handlelength": 1.1,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 0.8,
    "legend.labelspacing": 0.25,
    "legend.borderaxespad": 0.1,
}
METRICS = {
    "stability/argument": "twin distance",
    "stability/squared": "squared twin distance",
    "stability/primal": "twin distance of x",
    "stability/dual": "twin distance of y",
    "stability/worker": "workers’ twin distance",
    "stability/weak": "weak stability",
    "distance_from_start": "distance from the start",
    "consensus": "consensus error",
    "bytes_sent": "bytes sent",
    "auc/train": "training AUC",
    "auc/test": "test AUC",
    "gap/auc": "AUC gap",
    "objective/train": "training objective",
    "objective/test": "test objective",
    "gap/objective": "objective gap",
}
for kind, words in (("weak_pd", "weak"), ("strong_pd", "strong"), ("excess_primal", "excess")):
    METRICS[f"gap/{kind}"] = f"{words} gap"
    METRICS |= {f"risk/{kind}/{on}": f"{words} {on} risk" for on in ("empirical", "population")}
FACTORS = {
    "lr": "learning rate η",
    "workers": "workers m",
    "samples_per_worker": "samples per worker n",
    "local_steps": "local steps K",
    "rounds": "rounds T",
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
LONGEST_LABEL = 28


@dataclass(frozen=True)
class ReportFigure:
    """A matplotlib figure with its file name and its caption."""

    name: str
    caption: str
    figure: Figure

    def save(self, stem: Path) -> None:
        # Laying out takes most of the time, so both formats share one layout.
        self.figure.get_layout_engine().execute(self.figure)  # type: ignore[union-attr]
        self.figure.set_layout_engine(None)
        for kind, metadata in (("png", None), ("pdf", {"CreationDate": None})):
            with replacing(stem.with_suffix(f".{kind}")) as partial:
                self.figure.savefig(partial, format=kind, dpi=DOTS_PER_INCH, metadata=metadata)


def grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """A figure with [rows, columns] panels, and some room for a legend."""
    figure = Figure((columns * width + 0.2, rows * height + 0.4), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def flow(count: int, most_columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, in rows that are as even as they can be."""
    rows = math.ceil(count / most_columns)
    figure, panels = grid(rows, math.ceil(count / rows), width, height)
    for spare in panels.flat[count:]:
        spare.remove()
    return figure, list(panels.flat[:count])


def colours(count: int, ordered: bool = False) -> list[str]:
    """`count` colours. Ordered levels run from light to dark, which survives printing in grey."""
    if ordered:
        return [to_hex(colormaps["plasma"](shade)) for shade in np.linspace(0.78, 0.02, count)]
    return [PALETTE[index % len(PALETTE)] for index in range(count)]


def metric_label(name: str) -> str:
    plain = name.removeprefix("average/")
    return METRICS.get(plain, plain) + ("" if plain == name else ", avg.")


def factor_label(name: str) -> str:
    return FACTORS.get(name, name)


def short(label: str) -> str:
    """The label, cut so that a long path leaves its panel some room."""
    return label if len(label) <= LONGEST_LABEL else "…" + label[1 - LONGEST_LABEL :]


def number(value: float, digits: int = 3, powers: bool | None = None) -> str:
    if math.isnan(value):
        return ""
    if powers is None:
        powers = not 1e-3 <= abs(value) < 1e5
    if value in (0, 1, 10) or math.isinf(value) or not powers:
        return f"{float(f'{value:.{digits}g}'):g}".replace("-", "−").replace("inf", "∞")
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    factor = f"{abs(float(mantissa)):g}×".removeprefix("1×")
    return ("−" if value < 0 else "") + factor + power
