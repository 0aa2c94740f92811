"""Turns the JSON of `python -m deformkit bench` into Markdown tables, and into a chart.

python -m deformkit bench --targets --json bench.json
python tools/bench_report.py bench.json --chart docs/images/speed.png
"""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot, ticker
from matplotlib.axes import Axes

from deformkit._cli.bench import report
from deformkit._cli.bench.case import OURS, PASSES, Settings
from deformkit._cli.bench.conv import DENSE
from deformkit._cli.bench.results import CaseResult, Measurement, Verdict
from deformkit._tools.table import Table

CLASSES = {
    "one": "one offset\ngroup",
    "many": "many offset\ngroups",
    "grouped": "grouped",
    "tiny": "call overhead",
}
# A label, a colour that colour-blind readers can tell apart, and a marker. Ours is drawn last.
STYLES = {
    "torchvision": ("torchvision", "#d55e00", "s"),
    "mmcv": ("mmcv", "#cc79a7", "v"),
    "openvino": ("OpenVINO", "#009e73", "^"),
    "onnxruntime": ("ONNX Runtime", "#e69f00", "D"),
    OURS: (OURS, "#0072b2", "o"),
}


def markdown(table: Table) -> str:
    rule = ["---" if i < table.text_columns else "---:" for i in range(len(table.header))]
    lines = (f"| {' | '.join(cells)} |" for cells in (table.header, rule, *table.rows))
    return f"**{table.title}**\n\n" + "\n".join(lines).replace("MISSED", "**missed**")


def draw_pass(ax: Axes, results: list[CaseResult], timed_pass: str) -> None:
    for contestant, (label, colour, marker) in STYLES.items():
        ratios = {
            row: seconds / dense
            for row, result in enumerate(results)
            if (seconds := result.seconds(timed_pass, contestant))
            and (dense := result.seconds(timed_pass, DENSE))
        }
        if ratios:
            size = 70 if contestant == OURS else 32
            ax.scatter(
                [*ratios.values()],
                [*ratios],
                s=size,
                c=colour,
                marker=marker,
                label=label,
                zorder=3,
            )
        if contestant == OURS:
            for row, ratio in ratios.items():
                ax.annotate(
                    f"{ratio:.2f}×",
                    (ratio, row),
                    color=colour,
                    fontsize=9,
                    xytext=(-8, 0),
                    textcoords="offset points",
                    ha="right",
                    va="center",
                )
    ax.set_xscale("log")
    ax.axvline(1, color="0.55", linewidth=1)
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.set_title(timed_pass.replace("+", " + ").capitalize())
    ax.set_xlabel("time as a multiple of F.conv2d's (less is better)")
    ax.grid(color="0.92")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    for row in range(1, len(results)):
        if results[row].group != results[row - 1].group:
            ax.axhline(row - 0.5, color="0.75", linewidth=0.8)


def save_chart(path: Path, results: list[CaseResult], heading: str) -> None:
    size = 11, 1.9 + 0.29 * len(results)
    figure, axes = pyplot.subplots(
        1, 2, figsize=size, sharex=True, sharey=True, layout="constrained"
    )
    for ax, timed_pass in zip(axes, PASSES, strict=True):
        draw_pass(ax, results, timed_pass)
    left = axes[0]
    left.set_xlim(left=left.get_xlim()[0] / 2)  # Room for our figures.
    left.set_ylim(len(results) - 0.5, -0.5)
    left.set_yticks(range(len(results)), [result.name for result in results])
    rows = {
        r.group: [i for i, other in enumerate(results) if other.group == r.group] for r in results
    }
    classes = axes[1].secondary_yaxis("right")
    classes.set_ticks(
        [sum(row) / len(row) for row in rows.values()],
        [CLASSES[group] for group in rows],
        color="0.35",
    )
    classes.tick_params(length=0)
    classes.spines[:].set_visible(False)
    handles, labels = left.get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel(heading.replace("\n", "; "), fontsize=8, color="0.35")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("json", type=Path)
    parser.add_argument("--chart", type=Path, help="a .png or .svg file to write")
    arguments = parser.parse_args()

    run = json.loads(arguments.json.read_text())
    results = [
        CaseResult(**case | {"measurements": [Measurement(**m) for m in case["measurements"]]})
        for case in run["cases"]
    ]
    heading = report.heading(run["device"], Settings(**run["settings"]), run["versions"])
    tables = report.tables(results, [Verdict(**verdict) for verdict in run["targets"]])
    print(heading.replace("\n", "; "), *map(markdown, tables), *run["notes"], sep="\n\n")
    if arguments.chart:
        layers = [result for result in results if result.group in CLASSES]
        if not layers:
            parser.error(f"the chart shows the classes {', '.join(CLASSES)}, and the run has none")
        save_chart(arguments.chart, layers, heading)


if __name__ == "__main__":
    main()
