"""Plot the speedups from printed results: python -m benchmarks.figure RESULTS.md PLOT.png."""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter


def parse_table(text, last_column):
    """Parse the first Markdown table in `text` whose last column is `last_column`."""
    block = next(block for block in text.split("\n\n") if block.split("\n")[0].endswith(f"| {last_column} |"))
    names, _, *lines = (line.strip("| ").split(" | ") for line in block.splitlines() if line.startswith("|"))
    return pd.DataFrame(lines, columns=names)


def plot_speedups(ax, x, ratios, groups, **labels):
    for name in groups.unique():
        ax.scatter(x[groups == name].astype(float), ratios[groups == name].astype(float), label=name)
    ax.axhline(1, color="grey", linewidth=1)
    ax.set(xscale="log", yscale="log", **labels)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(ScalarFormatter())
    ax.grid(alpha=0.3)
    ax.legend()


def main(results_path, plot_path):
    text = Path(results_path).read_text()
    fits = parse_table(text, "difference")
    searches = parse_table(text, "ratio")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    labels = {"title": "One-class SVM fit", "xlabel": "scikit-learn's seconds", "ylabel": "times faster"}
    plot_speedups(left, fits["peer s"], fits["SVM fit"], fits["set"], **labels)
    feature_counts = searches["shape"].str.split(" x ").str[1]
    labels = {"title": "Exact 10-NN, against the fastest peer", "xlabel": "features"}
    plot_speedups(right, feature_counts, searches["ratio"], searches["metric"], **labels)
    figure.savefig(plot_path, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
