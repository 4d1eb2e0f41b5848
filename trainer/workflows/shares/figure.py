"""Draws shares and their intervals as a figure for a paper, with one panel for each class."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence, Sized

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trainer.labels.shares import GroupShares

_WIDTH = 7.0  # In inches, as are all sizes here. It spans the two columns of most journals.
_ROW_HEIGHT = 0.24
_MOST_PANELS = 12
_MOST_ROWS = 40
_MOST_DATES = 7  # So many fit side by side.
_LONGEST_NAME = 32
_INK, _FAINT = "#1f4e79", "#8c8c8c"
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "grid.linewidth": 0.6,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "text.parse_math": False,  # A name such as $AAPL stays text.
}


def draw_figure(
    classes: Sequence[str],
    groups: Mapping[str, GroupShares],
    by: str | None,
    period: str | None,
    format: str,
    creator: str,
) -> bytes:
    """Returns the content of the figure's file. The first of `groups` is the whole."""
    whole, *parts = groups.items()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if not parts:
            figure, caption = _by_class(classes, whole[1])
        elif period:
            figure, caption = _over_time(classes, whole[1], dict(parts), period)
        else:
            figure, caption = _by_group(classes, groups, by or "")
        if any(np.isnan(group.low).all() for group in groups.values()):
            caption += " A hollow point has too few labels for an interval."
        counts = f"{whole[1].posts:,} posts, with a random sample of {whole[1].labels:,} labels."
        figure.supxlabel(f"{caption}\n{counts}", x=0.01, ha="left", fontsize=7, color="#444444")
        content = io.BytesIO()
        figure.savefig(content, format=format, dpi=300, metadata={"Creator": creator})
    return content.getvalue()


def _by_class(classes: Sequence[str], whole: GroupShares) -> tuple[Figure, str]:
    shown = np.argsort(-whole.shares, kind="stable")[:_MOST_ROWS]
    figure = Figure((_WIDTH * 0.7, 0.9 + 1.3 * _ROW_HEIGHT * len(shown)), layout="constrained")
    axes = figure.subplots()
    shares, low, high = (values[shown] for values in whole[:3])
    _plot_rows(axes, [_short(classes[index]) for index in shown], shares, low, high)
    figures = [
        f"{share:.1%}".rjust(5, "\N{FIGURE SPACE}")
        + ("" if np.isnan(start) else f"  ({start:.1%} to {end:.1%})")
        for share, start, end in zip(shares, low, high, strict=True)
    ]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(shown)), figures)
    right.tick_params(length=0)
    right.spines[:].set_visible(False)
    return figure, f"Share of posts, with 95% intervals.{_left_out(shown, classes, 'classes')}"


def _by_group(
    classes: Sequence[str], groups: Mapping[str, GroupShares], by: str
) -> tuple[Figure, str]:
    largest = set(sorted(groups, key=lambda name: -groups[name].posts)[: _MOST_ROWS + 1])
    shown = {name: group for name, group in groups.items() if name in largest}
    whole = next(iter(groups.values()))
    figure, panels = _panels(classes, whole, 4, 0.55 + _ROW_HEIGHT * len(shown))
    names = [f"{_short(name)} (n = {group.labels:,})" for name, group in shown.items()]
    for index, axes in panels.items():
        axes.axvline(whole.shares[index], color=_FAINT, linewidth=0.7, linestyle="--")
        _plot_rows(axes, names, *_of_class(shown, index))
    left_out = _left_out(panels, classes, "classes")
    left_out += _left_out(list(shown)[1:], list(groups)[1:], "groups")
    caption = f"Share of posts by {_short(by)}, with 95% intervals from n labels."
    return figure, f"{caption} The dashed line is the whole.{left_out}"


def _over_time(
    classes: Sequence[str], whole: GroupShares, groups: Mapping[str, GroupShares], period: str
) -> tuple[Figure, str]:
    dated = {name: group for name, group in groups.items() if name[0].isdecimal()}
    dates = np.array(list(dated), "datetime64[D]")
    columns = 1 if len(classes) <= 4 else 2
    figure, panels = _panels(classes, whole, columns, 1.35, over_time=True)
    unit, length = {"day": ("D", 1), "week": ("D", 7), "month": ("M", 1)}[period]
    first, last = dates[[0, -1]].astype(f"datetime64[{unit}]")
    periods = np.arange(first, last + 1, length)
    ticks = periods[:: math.ceil(len(periods) / (_MOST_DATES // columns))]
    for index, axes in panels.items():
        shares, low, high = _of_class(dated, index)
        axes.axhline(whole.shares[index], color=_FAINT, linewidth=0.7, linestyle="--")
        axes.plot(dates, np.where(np.isnan(low), np.nan, shares), color=_INK, linewidth=0.6)
        axes.vlines(dates, low, high, color=_INK, linewidth=1.2 if len(dates) < 60 else 0.5)
        _plot_points(axes, dates, shares, np.isnan(low), size=4.5 if len(dates) < 60 else 2)
        axes.set_ylim(bottom=0)
        _as_percentages(axes.yaxis)
        axes.set_xticks(ticks.astype(dates.dtype), list(map(str, ticks)))
    caption = f"Share of posts by {period}, with 95% intervals. The dashed line is the whole."
    return figure, caption + _left_out(panels, classes, "classes")


def _panels(
    classes: Sequence[str],
    whole: GroupShares,
    most_columns: int,
    height: float,
    over_time: bool = False,
) -> tuple[Figure, dict[int, Axes]]:
    """Returns a figure, and a panel for each of the commonest classes by its index."""
    shown = sorted(np.argsort(-whole.shares, kind="stable")[:_MOST_PANELS].tolist())
    rows = math.ceil(len(shown) / most_columns)
    columns = math.ceil(len(shown) / rows)
    figure = Figure((_WIDTH, 0.45 + rows * height), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=not over_time, squeeze=False).flatten()
    for axes in grid[len(shown) :]:
        axes.remove()
    for index, axes in zip(shown, grid, strict=False):
        axes.set_title(_short(classes[index]))
    return figure, dict(zip(shown, grid, strict=False))


def _of_class(groups: Mapping[str, GroupShares], index: int) -> np.ndarray:
    """Returns float [3, groups]: one class's shares, and their lower and upper bounds."""
    return np.array([[values[index] for values in group[:3]] for group in groups.values()]).T


def _plot_rows(
    axes: Axes, names: Sequence[str], shares: np.ndarray, low: np.ndarray, high: np.ndarray
) -> None:
    rows = np.arange(len(names))
    axes.hlines(rows, low, high, color=_INK, linewidth=1.2)
    _plot_points(axes, shares, rows, np.isnan(low), size=4.5)
    axes.set_yticks(rows, names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.set_xlim(left=0)
    _as_percentages(axes.xaxis)


def _as_percentages(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axis.grid()


def _plot_points(
    axes: Axes, x: np.ndarray, y: np.ndarray, is_hollow: np.ndarray, size: float
) -> None:
    for chosen, edge, face in ((~is_hollow, _INK, _INK), (is_hollow, _FAINT, "white")):
        style = {"markersize": size, "markeredgecolor": edge, "markerfacecolor": face}
        # A point at 0% is drawn whole, and takes no room from the panel.
        axes.plot(x[chosen], y[chosen], "o", clip_on=False, in_layout=False, **style)


def _short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _left_out(shown: Sized, everything: Sized, what: str) -> str:
    if len(shown) == len(everything):
        return ""
    return f"\nThe {len(shown)} largest of {len(everything):,} {what} are shown."
