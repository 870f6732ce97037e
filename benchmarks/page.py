"""Writes docs/reference/benchmarks.md and its chart from the latest results of each benchmark."""

import ast
import dataclasses
import json
import math
import os
import platform
import subprocess
from html import escape
from importlib.metadata import version
from pathlib import Path

from benchmarks.results import Row

HERE = Path(__file__).parent
RESULTS, PAGE, CHART = (
    HERE / "results.json",
    HERE.parent / "docs/reference/benchmarks.md",
    HERE.parent / "docs/reference/benchmarks.svg",
)
TITLES = {
    "launch": "Launch",
    "warm": "Warm restarts",
    "real_jobs": "Warm restarts of real jobs",
    "goodput": "Goodput",
    "checkpoint": "Checkpoints",
    "saves": "Saves in the background",
    "bucket": "Checkpoints in a bucket",
    "lost_time": "Time lost by a fine-tune",
    "training": "Training loops",
    "preflight": "Preflight",
    "elastic": "Elastic membership",
    "moving": "A moving coordinator",
    "roles": "Roles",
    "scale": "Scale",
    "watch": "Watching a job",
    "store": "Store",
    "collectives": "Array collectives",
    "rpc": "RPC",
}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def target(row):
    if row.met is None:
        return ""
    if row.min_ratio is not None:
        wanted = (
            f"{row.min_ratio:.2g}× or more" if row.min_ratio < 1 else f"{round(row.min_ratio, 2):g}× or more"
        )
    else:
        wanted = f"at {'least' if row.higher_is_better else 'most'} {row.limit:g} {row.unit}"
    return f"{wanted}: {'met' if row.met else '**missed**'}"


def table_line(row):
    peer = "" if row.peer is None else f"{figure(row.peer)} {row.unit} ({row.peer_name})"
    ratio = f"{figure(row.ratio)}×" if row.ratio else ""
    return f"| {row.work} | {figure(row.ours)} {row.unit} | {peer} | {ratio} | {target(row)} | {row.note} |"


def machine():
    cpu = next(
        (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")), ""
    )
    etcd = subprocess.run(["etcd", "--version"], capture_output=True, text=True, check=True).stdout.split()[2]
    return (
        f"{len(os.sched_getaffinity(0))} cores ({cpu.partition(': ')[2] or platform.machine()}), no GPU, loopback, "
        f"Python {platform.python_version()}, torch {version('torch')}, etcd {etcd}"
    )


def update(name, rows):
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    stored[name] = {"machine": machine(), "rows": [dataclasses.asdict(row) for row in rows]}
    RESULTS.write_text(json.dumps(stored, indent=1) + "\n")
    results = {name: [Row(**row) for row in stored[name]["rows"]] for name in TITLES if name in stored}
    machines = "; ".join(sorted({result["machine"] for result in stored.values()}))
    lines = [
        "# Benchmarks\n",
        "`bin/bench` measures elaunch and its peer in the same run, and writes this page; `bin/bench NAME` runs one",
        "section. A ratio above 1 means that elaunch is better. Figures vary from run to run on a shared machine.\n",
        f"Measured on: {machines}.\n",
        "![How many times better than its peer elaunch is, for each ratio that has a target](benchmarks.svg)",
    ]
    for name, rows in results.items():
        method = ast.get_docstring(ast.parse((HERE / f"bench_{name}.py").read_text()))
        lines += [f"\n## {TITLES[name]} (`{name}`)\n", f"{method}\n"]
        lines += [
            "| Work | elaunch | Peer | Ratio | Target | Note |",
            "|---|---|---|---|---|---|",
            *map(table_line, rows),
        ]
    PAGE.write_text("\n".join(lines) + "\n")
    CHART.write_text(
        chart(
            [
                (TITLES[name], row)
                for name, rows in results.items()
                for row in rows
                if row.min_ratio and row.ratio
            ]
        )
    )


def chart(rows):
    """Bars from 1× on a logarithmic axis, with a tick at each target."""
    left, decade, step = 560, 150, 22
    height = step * len(rows) + 64

    def x(ratio):
        return round(left + decade * math.log10(min(max(ratio, 0.5), 150)))

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 940 {height}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="10" y="18" font-weight="bold">Times better than the peer (black tick: the target)</text>',
    ]
    for mark in (1, 3, 10, 30, 100):
        parts.append(f'<path d="M{x(mark)} 28V{height - 26}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(mark)}" y="{height - 10}" text-anchor="middle" fill="#555">{mark}×</text>')
    for place, (title, row) in enumerate(rows):
        y, ends = 34 + step * place, sorted((x(1), x(row.ratio)))
        colour = "#2a7ab0" if row.met else "#c8553d"
        label = row.work if row.work.startswith(title) else f"{title}: {row.work}"
        parts += [
            f'<text x="{x(0.5) - 6}" y="{y + 12}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{ends[0]}" y="{y}" width="{ends[1] - ends[0]}" height="15" fill="{colour}"/>',
            f'<path d="M{x(row.min_ratio)} {y - 2}v19" stroke="#000" stroke-width="2"/>',
            f'<text x="{max(ends[1], x(row.min_ratio)) + 6}" y="{y + 12}">{figure(row.ratio)}×</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
