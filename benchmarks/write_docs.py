"""Turns the JSON of `python -m benchmarks` into the performance page's tables and chart.

python -m benchmarks --targets --json bench.json
python -m benchmarks.write_docs bench.json --chart docs/images/speed.png \\
    --page docs/reference/performance.md
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib import pyplot, ticker
from matplotlib.axes import Axes

from benchmarks import report
from benchmarks.contestants import DENSE, GRID_SAMPLE, OURS
from benchmarks.results import MIB, CaseResult, Measurement
from benchmarks.table import Table
from deformkit._cli.bench.cli import heading
from deformkit._cli.bench.timer import PASSES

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
CLASS_ROWS = {
    "one": "One offset group",
    "many": "Many offset groups",
    "grouped": "Grouped and depthwise",
    "tiny": "A tiny call",
    "per-channel": "1 to 4 channels to an offset group",
    "large-kernel": "Depthwise, 7×7",
    "thin": "1 to 3 inputs or outputs",
    "small-maps": "Small maps, large weights",
    "unusual": "Unusual sizes",
    "1d-3d": "1D and 3D",
    "aggregation": "Aggregation",
    "attention": "Attention",
}
RIVALS = {
    "torchvision": "torchvision",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    GRID_SAMPLE: "`grid_sample`",
}
WORST_CASES = 4
# A usual layer, one with large weights, and one with large images at two batch sizes.
MEMORY_ROWS = ("r50-c3", "fewshot", "restore", "restore-23")


def ratios(results: Sequence[CaseResult], timed_pass: str, over: str, under: str) -> list[float]:
    pairs = ((r.seconds(timed_pass, over), r.seconds(timed_pass, under)) for r in results)
    return [above / below for above, below in pairs if above and below]


def mean_ratios(results: Sequence[CaseResult], over: str, under: str) -> str:
    """The geometric mean of one contestant's time over another's, for each pass."""
    passes = filter(None, (ratios(results, timed_pass, over, under) for timed_pass in PASSES))
    means = map(statistics.geometric_mean, passes)
    return " / ".join(f"{mean:.2f}×" if mean < 10 else f"{report.figure(mean)}×" for mean in means)


def class_table(results: Sequence[CaseResult]) -> Table:
    rows = [
        [title, str(len(members)), mean_ratios(members, OURS, DENSE)]
        + [mean_ratios(members, rival, OURS) for rival in RIVALS]
        for group, title in CLASS_ROWS.items()
        if (members := [result for result in results if result.group == group])
    ]
    header = ["Class", "Layers", "Our time over dense", *RIVALS.values()]
    return Table("By class", header, rows, text_columns=1)


def worst_table(results: Sequence[CaseResult]) -> Table:
    def slowdowns(result: CaseResult) -> list[float]:
        return [ratio for name in PASSES for ratio in ratios([result], name, OURS, DENSE)]

    worst = sorted(filter(slowdowns, results), key=lambda result: -max(slowdowns(result)))
    rows = [[r.name, r.description, mean_ratios([r], OURS, DENSE)] for r in worst[:WORST_CASES]]
    return Table("Worst cases", ["Worst case", "Size", "Our time over dense"], rows, text_columns=2)


def memory_table(results: Sequence[CaseResult]) -> Table:
    def mebibytes(result: CaseResult, contestant: str) -> str:
        found = filter(None, (result.find(timed_pass, contestant) for timed_pass in PASSES))
        return " / ".join(f"{m.extra_bytes / MIB:.0f}" for m in found if m.extra_bytes is not None)

    columns = {OURS: OURS, DENSE: "Dense", **RIVALS}
    del columns[GRID_SAMPLE]
    rows = [
        [result.name, result.description, *(mebibytes(result, name) for name in columns)]
        for result in results
        if result.name in MEMORY_ROWS and mebibytes(result, OURS)
    ]
    return Table("Memory", ["Layer", "Size", *columns.values()], rows, text_columns=2)


def tables(results: Sequence[CaseResult]) -> Iterator[Table]:
    made = (make(results) for make in (class_table, worst_table, memory_table))
    return (table for table in made if table.rows)


def markdown(table: Table) -> str:
    rule = ["---" if i < table.text_columns else "---:" for i in range(len(table.header))]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (table.header, rule, *table.rows))


def rewrite(page: Path, results: Sequence[CaseResult]) -> None:
    """Each table takes the place of the page's table that has the same first heading."""
    text = page.read_text()
    for table in tables(results):
        pattern = rf"(?<=\n\n)\| {table.header[0]} \|.*\n(\|.*\n)+"
        text, count = re.subn(pattern, markdown(table), text)
        if count != 1:
            raise SystemExit(f"{page} must have one table headed {table.header[0]!r}, not {count}.")
    page.write_text(text)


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


def save_chart(path: Path, results: list[CaseResult], caption: str) -> None:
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
    figure.supxlabel(caption.replace("\n", "; "), fontsize=8, color="0.35")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("json", type=Path)
    parser.add_argument("--chart", type=Path, help="a .png or .svg file to write")
    parser.add_argument("--page", type=Path, help="a Markdown file whose tables to rewrite")
    arguments = parser.parse_args()

    run = json.loads(arguments.json.read_text())
    results = [
        CaseResult(**case | {"measurements": [Measurement(**m) for m in case["measurements"]]})
        for case in run["cases"]
    ]
    print(
        heading(run).replace("\n", "; "), *map(markdown, tables(results)), *run["notes"], sep="\n\n"
    )
    if arguments.page:
        rewrite(arguments.page, results)
    if arguments.chart:
        layers = [result for result in results if result.group in CLASSES]
        if not layers:
            parser.error(f"the chart shows the classes {', '.join(CLASSES)}, and the run has none")
        save_chart(arguments.chart, layers, heading(run))


if __name__ == "__main__":
    main()
