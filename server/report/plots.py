"""The figures. None leans on hue: lines differ in marker and dash, and maps in lightness."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedthorn.core.text import visible

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name is text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "fedthorn",
}
WIDTH = 9.5
LEGEND_LETTERS = 140
MOST_NAMED = 40
# Okabe and Ito's colours.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vPX*"
DASHES = ["-", "--", "-.", ":"]
ACCEPTED = LinearSegmentedColormap.from_list("accepted", ["#CFE5F5", "#3F97D6"]).with_extremes(
    bad="white"
)
MARKS = {"refused": "black", "doubted": "#B84A00", "no weight": "#A0A0A0", "absent": "#F0E442"}
"""What a map of weights shows in place of a weight."""

Curve = Sequence[Mapping[int, float]]
"""A value by round, for each seed."""


def curves(panels: Mapping[str, Mapping[str, Curve]], measure: str) -> Figure:
    """A line is the mean over the seeds, and its band spans them."""
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = -(-len(panels) // columns)
    figure = Figure((WIDTH, 0.6 + 2.9 * rows))
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    handles = {}
    for axes, (title, lines) in zip(grid.flat, panels.items(), strict=False):
        for name, seeds in lines.items():
            if rounds := sorted(set.intersection(*map(set, seeds))) if seeds else []:
                values = np.array([[seed[one] for one in rounds] for seed in seeds], float)
                handles[name] = _line(axes, rounds, values, names.index(name))
        axes.set(title=visible(title), xlabel="round")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel(measure)
    if len(handles) > 1:
        figure.legend(
            handles.values(),
            map(visible, handles),
            loc="outside lower center",
            ncols=max(1, min(len(handles), LEGEND_LETTERS // (8 + max(map(len, handles))))),
            handlelength=3,
        )
    return figure


def verdict_map(
    weights: NDArray[Any], marks: NDArray[Any], labels: Sequence[str], attackers: int, party: str
) -> Figure:
    """Both are parties by rounds, with NaN for none. A mark is a place in `MARKS`."""
    figure = Figure((WIDTH, min(7.5, 1.5 + 0.17 * len(labels))))
    axes = figure.subplots()
    extent = (0.5, weights.shape[1] + 0.5, len(labels) - 0.5, -0.5)
    top = max(float(np.nanmax(weights)), 1e-9)
    draw = partial(axes.imshow, vmin=0, aspect="auto", interpolation="none", extent=extent)
    image = draw(weights, ACCEPTED, vmax=top)
    draw(marks, ListedColormap([*MARKS.values()]), vmax=len(MARKS) - 1)
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _name_rows(axes, labels, attackers, party)
    figure.colorbar(image, label="weight, if accepted", fraction=0.04, pad=0.015)
    shown = MARKS | {"not drawn": "white"}
    keys = [Patch(facecolor=colour, edgecolor="grey") for colour in shown.values()]
    figure.legend(keys, shown, loc="outside lower center", ncols=len(shown))
    return figure


def label_mix(
    shares: NDArray[Any], labels: Sequence[str], attackers: int, classes: Sequence[str]
) -> Figure:
    figure = Figure((WIDTH, min(6, 1.2 + 0.17 * len(labels))))
    axes = figure.subplots()
    image = axes.imshow(
        100 * shares, "Greys", vmin=0, vmax=100, aspect="auto", interpolation="none"
    )
    if len(classes) <= MOST_NAMED:
        axes.set_xticks(range(len(classes)), [_short(name) for name in classes])
        axes.tick_params("x", rotation=90 if sum(map(len, classes)) > 80 else 0)
    axes.set_xlabel("class")
    _name_rows(axes, labels, attackers, "client")
    figure.colorbar(image, label="% of the client's examples", fraction=0.04, pad=0.015)
    return figure


def survival_curves(
    times: Sequence[float], groups: Mapping[str, Sequence[Any]], unit: str
) -> Figure:
    """Each group's share without an event at each time, or `None` once nobody is followed."""
    figure = Figure((WIDTH, 3.8))
    axes = figure.subplots()
    for number, (name, shares) in enumerate(groups.items()):
        line = _line(axes, times, 100 * np.array([shares], float), number)
        line.set(drawstyle="steps-post", label=name)
    axes.set(xlabel=_short(unit), ylabel="without the event, %", xlim=(0, None), ylim=(0, 102))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=len(groups), handlelength=3)
    return figure


def heat_map(values: NDArray[Any], rows: Sequence[Sequence[str]], columns: Sequence[str]) -> Figure:
    """Each of `rows` is a name, and then a text for each value."""
    figure = Figure((min(WIDTH * 1.6, 2.5 + 1.1 * len(columns)), 0.9 + 0.38 * len(rows)))
    axes = figure.subplots()
    image = axes.imshow(values, "cividis", aspect="auto")
    axes.set_xticks(range(len(columns)), [visible(name).replace(" ", "\n") for name in columns])
    axes.set_yticks(range(len(rows)), [visible(row[0]) for row in rows])
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values):
        dark = np.isfinite(value) and np.asarray(image.norm(value)) < 0.55
        ink = "white" if dark else "black"
        axes.text(column, row, rows[row][column + 1], ha="center", va="center", color=ink)
    return figure


def _line(axes: Axes, rounds: Sequence[float], values: NDArray[Any], number: int) -> Any:
    colour = COLOURS[number % len(COLOURS)]
    if len(values) > 1:
        axes.fill_between(rounds, values.min(0), values.max(0), color=colour, alpha=0.15, lw=0)
    (line,) = axes.plot(
        rounds,
        values.mean(0),
        color=colour,
        linestyle=DASHES[number % len(DASHES)],
        marker=MARKERS[number % len(MARKERS)],
        markersize=4.5,
        markevery=-(-len(rounds) // 12),
    )
    return line


def _name_rows(axes: Axes, labels: Sequence[str], attackers: int, party: str) -> None:
    if len(labels) <= MOST_NAMED:
        axes.set_yticks(range(len(labels)), [_short(label) for label in labels])
    elif 0 < attackers < len(labels):
        middles = [attackers / 2, (attackers + len(labels)) / 2]
        axes.set_yticks(middles, [f"{attackers} attackers", f"{len(labels) - attackers} honest"])
    else:
        places = range(0, len(labels), -(-len(labels) // 12))
        axes.set_yticks(places, [_short(labels[place]) for place in places])
    if 0 < attackers < len(labels):
        axes.axhline(attackers - 0.5, color="#D55E00", linewidth=1.5, linestyle="--")
    axes.set_ylabel(party)


def _short(name: str) -> str:
    name = visible(name)
    return name if len(name) <= 28 else f"{name[:27]}…"
