"""Results as Markdown tables, JSON and a plot."""

import dataclasses
import itertools
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from .timer import Point


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def cells(point: Point) -> dict[str, str]:
    times = {f"{name} (us)": value for name, value in point.times.items()}
    figures = times | ({"speed-up": point.speedup} if point.peers else {}) | point.notes
    return {k: str(v) for k, v in point.case.items()} | {k: _number(v) for k, v in figures.items()}


def _table(title: str, points: list[Point]) -> str:
    rows = [cells(point) for point in points]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    parts = [f"## {title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    if speedups := [point.speedup for point in points if point.peers]:
        mean, worst = statistics.geometric_mean(speedups), min(speedups)
        summary = (
            f"Speed-up over the fastest peer: {mean:.2f} in geometric mean, {worst:.2f} at worst."
        )
        parts.insert(1, summary)
    return "\n\n".join(parts)


def _plot_gemm(points: list[Point], card: str) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for shape, group in itertools.groupby(points, lambda point: point.case["shape"]):
        sizes, speedups = zip(*((point.case["M"], point.speedup) for point in group), strict=True)
        axes.plot(sizes, speedups, marker=".", label=shape)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="M (tokens)", ylabel="speed-up over cuBLAS", title=f"gemm on an {card}")
    axes.legend(title="weights, N x K", fontsize="small")
    return figure


def write(points: list[Point], machine: dict[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine, "points": [dataclasses.asdict(point) for point in points]}
    (folder / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    tables = {title: list(group) for title, group in itertools.groupby(points, lambda p: p.table)}
    heading = (
        "# Results\n\n" + ", ".join(f"{name} {value}" for name, value in machine.items()) + "."
    )
    sections = [heading, *(_table(title, group) for title, group in tables.items())]
    (folder / "results.md").write_text("\n\n".join(sections) + "\n")
    if "GEMM" in tables:
        _plot_gemm(tables["GEMM"], machine["GPU"]).savefig(folder / "gemm.png", dpi=110)
