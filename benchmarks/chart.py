import matplotlib
from matplotlib.figure import Figure

from benchmarks.measure import figure


def draw(rows, path):
    """One pair of bars for each row, scaled to the peer."""
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "nexrun"}
    chart = Figure((8, 0.62 * len(rows) + 0.7), layout="constrained")
    axes = chart.subplots()
    for offset, name, column, colour in (
        (-0.2, "nexrun", 1, "#2563eb"),
        (0.2, "APScheduler", 2, "#a3a3a3"),
    ):
        places = [index + offset for index in range(len(rows))]
        bars = axes.barh(
            places, [row[column] / row[2] for row in rows], 0.38, color=colour, label=name
        )
        axes.bar_label(bars, [figure(row[column]) for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(xticks=[], xlim=(0, 1.15))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.legend(loc="outside upper right", ncols=2, frameon=False, title="Shorter is better")
    chart.savefig(path, metadata={"Date": None})
