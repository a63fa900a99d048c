"""What all figures share: their style, labels, panel grids, marks and axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from distsgda.runs.files import replacing
from distsgda.studies.record import Curve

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
    "stability/loss": "largest loss difference",
    "stability/prediction": "mean score difference",
    "distance_from_start": "distance from the start",
    "consensus": "consensus error",
    "bytes_sent": "bytes sent",
    "auc/train": "training AUC",
    "auc/test": "test AUC",
    "auc/validation": "validation AUC",
    "gap/auc": "AUC gap",
    "objective/train": "training objective",
    "objective/test": "test objective",
    "objective/validation": "validation objective",
    "gap/objective": "objective gap",
}
for kind, words in (("weak_pd", "weak"), ("strong_pd", "strong"), ("excess_primal", "excess")):
    METRICS[f"gap/{kind}"] = f"{words} gap"
    METRICS |= {f"risk/{kind}/{on}": f"{words} {on} risk" for on in ("empirical", "population")}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
LONGEST_LABEL = 28
BOUND: dict[str, Any] = {"linestyle": (0, (1, 1.4)), "linewidth": 1.2}
LAYER: dict[str, Any] = {"linestyle": (0, (3, 1.6)), "linewidth": 0.6}
LOGARITHMIC_SPAN = 25
MOST_DECADES = 12
"""A blow-up or a useless bound leaves the panel, so that the rest can still be read."""
LARGEST = 1e150
"""matplotlib overflows while it places ticks near the end of the floats."""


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
    """A metric's name as an axis shows it."""
    plain = name.removeprefix("average/")
    return METRICS.get(plain, plain) + ("" if plain == name else ", avg.")


def short(label: str) -> str:
    """The label, cut so that a long path leaves its panel some room."""
    return label if len(label) <= LONGEST_LABEL else "…" + label[1 - LONGEST_LABEL :]


def number(value: float, digits: int = 3, powers: bool | None = None) -> str:
    """A number as figures print it, with a power of ten if it is very large or small."""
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


class Panel:
    """Axes whose scale follows the means and bounds drawn in them. Intervals may be cut off."""

    def __init__(self, axes: Axes, magnitude: bool) -> None:
        self.axes, self.magnitude = axes, magnitude
        self.has_bound = False
        self._bands: list[tuple[Curve, str]] = []
        self._shown: list[float] = []
        self._ends: list[float] = []
        """The values that decide between a linear and a logarithmic scale."""

    def curve(self, curve: Curve, colour: str, band: bool = True, **style: Any) -> None:
        mean, low, high = map(drawable, curve[1:])
        marker = "o" if len(mean) == 1 else None
        self.axes.plot(curve.times, mean, color=colour, marker=marker, markersize=3, **style)
        if band:
            self._bands.append((Curve(curve.times, mean, low, high), colour))
        # A distance starts from nothing, which would take up most of a logarithmic axis.
        settled = len(mean) // 20
        self._shown += [*mean[settled:], *high[settled:]]
        self._ends += [*mean[-1:]]

    def bound(self, curve: Curve, colour: str) -> None:
        self.curve(curve, colour, band=False, **BOUND)
        self.has_bound = True

    def include(self, values: np.ndarray, scaling: bool = True) -> None:
        self._shown += [*values]
        self._ends += [*values] * scaling

    @property
    def is_wide(self) -> bool:
        ends = [abs(end) for end in self._ends if abs(end) > 0]
        return max(ends, default=0) > LOGARITHMIC_SPAN * min(ends, default=0)

    def finish(self, logarithmic: bool = False) -> None:
        """Choose the scale, and draw the intervals and the ticks."""
        ends, shown = np.abs(self._ends), np.array(self._shown)
        ends, signed = ends[ends > 0], bool((shown < 0).any())
        wide = len(ends) and (logarithmic or self.is_wide)
        linear = not (wide and (self.magnitude or self.has_bound))
        self._draw_bands()
        if linear:
            if self.magnitude and not signed:
                self.axes.set_ylim(0, 1.04 * abs(self.axes.get_ylim()[1]))
            linear_axis(self.axes, "y")
        elif signed:
            self._logarithmic_around_zero(np.nanmin(shown), np.nanmax(shown))
        else:
            low = max(shown[shown > 0].min(), ends.min() / 300)
            self.axes.set_ylim(low / 2, 2 * min(np.nanmax(shown), low * 10**MOST_DECADES))
            log_axis(self.axes, "y")

    def _draw_bands(self) -> None:
        """A curve that has an interval at only a few of its times gets a bar at each of them."""
        for (times, mean, low, high), colour in self._bands:
            known = ~np.isnan(low + high)
            if 2 * known.sum() > max(np.isfinite(mean).sum(), 2):
                self.axes.fill_between(times, low, high, color=colour, alpha=0.12, linewidth=0)
            elif known.any():
                times, ends = times[known], np.stack([low, high])[:, known]
                self.axes.vlines(times, *ends, color=colour, alpha=0.45, linewidth=0.8)
                self.axes.scatter([times, times], ends, 18, colour, marker="_", linewidths=0.9)

    def _logarithmic_around_zero(self, least: float, most: float) -> None:
        linear = 10 ** np.ceil(np.log10(-least))
        self.axes.set_yscale("symlog", linthresh=linear)
        self.axes.set_ylim(-linear, 2 * max(most, linear))
        decades = np.arange(np.log10(2 * max(most / linear, 1)))
        self.axes.set_yticks([-linear, 0, *linear * 10 ** decades[:: len(decades) // 4 + 1]])
        self.axes.yaxis.set_minor_locator(NullLocator())
        self.axes.yaxis.set_major_formatter(_formatter(powers=linear < 1e-3))


def finish_alike(panels: Sequence[Panel]) -> None:
    """Finish one metric's panels, all linear or all logarithmic."""
    for panel in panels:
        panel.finish(logarithmic=any(each.is_wide for each in panels))


def drawable(values: Any) -> np.ndarray:
    """The values, with NaN for those too large to draw."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) < LARGEST, values, np.nan)


def log_axis(axes: Axes, which: str) -> None:
    """Give axis "x" or "y" a log scale, with ticks that suit its range."""
    getattr(axes, f"set_{which}scale")("log")
    axis, (low, high) = getattr(axes, f"{which}axis"), getattr(axes, f"get_{which}lim")()
    within = (1, 2, 5) if high < 25 * low else (1, 3) if high < 100 * low else (1,)
    narrow = high < 4 * low
    axis.set_major_locator(MaxNLocator(4) if narrow else LogLocator(subs=within, numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(_formatter(powers=low < 1e-3 or high > 1e5))


def linear_axis(axes: Axes, which: str, integer: bool = False) -> None:
    """Give axis "x" or "y" a few round ticks."""
    axis, extent = getattr(axes, f"{which}axis"), np.abs(getattr(axes, f"get_{which}lim")()).max()
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=integer, min_n_ticks=3))
    axis.set_major_formatter(_formatter(powers=not 1e-3 < extent < 1e5))


def time_axis(axes: Axes, unit: str = "round") -> None:
    """Make the x axis count rounds, or another unit, from 0."""
    axes.set_xlabel(unit)
    axes.set_xlim(left=0)
    linear_axis(axes, "x", integer=True)


def key(colour: str, **style: Any) -> Line2D:
    """A line for a legend."""
    return Line2D([], [], color=colour, **style)


def _formatter(powers: bool) -> FuncFormatter:
    """One notation for all the ticks of an axis."""
    return FuncFormatter(lambda value, _: number(value, 6, powers))
