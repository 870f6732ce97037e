"""Runs the README's job, and draws what it printed and when as an SVG. Usage: picture.py FILE"""

import io
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.terminal_theme import TerminalTheme
from rich.text import Text

ROOT = Path(__file__).parent.parent
ARGUMENTS = "--nproc_per_node 4 --max_restarts 1 examples/train_numpy.py"
COLUMNS = 100
FONTS = "Menlo, Consolas, DejaVu Sans Mono, monospace"
THEME = TerminalTheme((22, 27, 34), (220, 226, 232), [(0, 0, 0)] * 8)
GREY, RED, GREEN, BLUE = "#8b949e", "#ff7b72", "#56d364", "#79c0ff"
CRASH, RESUME = "crashes on purpose", "resuming from"
STYLES = {CRASH: RED, " ended: ": RED, " started: ": GREEN, RESUME: GREEN, "elaunch: ": BLUE}


def run_job():
    """Returns each line of the job's output, with the seconds from the launch to its arrival."""
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "elaunch", *ARGUMENTS.split()],
        cwd=ROOT,
        env=os.environ | {"PET_NODE_NAME": "node1"},  # Keeps this machine's name out of the picture.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        lines = [(time.monotonic() - started, line.rstrip()) for line in job.stdout]
    output = "\n".join(line for _, line in lines)
    if job.returncode != 0:
        sys.exit(f"{output}\nThe job failed with status {job.returncode}, so no picture was drawn.")
    if not re.search("round 1 started.*warm", output):
        sys.exit(f"{output}\nThe job crashed before warm starts were ready. Try again on an idle machine.")
    if "/" in output:
        sys.exit(f"{output}\nThe output holds a path of this machine, so no picture was drawn.")
    return lines


def transcript(lines):
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", style=GREY, no_wrap=True)
    table.add_column()
    for seconds, line in lines:
        style = next((style for words, style in STYLES.items() if words in line), "")
        table.add_row(f"{seconds:.2f} s", Text(line, style))
    return table


def timeline(lines):
    """Returns a bar for the job's whole time, in which the part from the crash to the resume is red."""
    crash, resume = (next(seconds for seconds, line in lines if words in line) for words in (CRASH, RESUME))
    cell_s = lines[-1][0] / COLUMNS
    before, down = round(crash / cell_s), max(1, round((resume - crash) / cell_s))
    bar = [(before, GREEN), (down, RED), (COLUMNS - before - down, GREEN)]
    return Text.assemble(
        ("launch".ljust(COLUMNS - 4) + "exit\n", GREY),
        *((" " * cells, f"on {colour}") for cells, colour in bar),
        "\n" + " " * before,
        (f"^ {resume - crash:.2f} s from the crash to the resume", f"bold {RED}"),
    )


def draw(lines):
    console = Console(file=io.StringIO(), width=COLUMNS, record=True)
    console.print(Text(f"$ bin/elaunch {ARGUMENTS}", "bold"), transcript(lines))
    console.line()
    console.print(timeline(lines))
    svg = console.export_svg(title="", theme=THEME, unique_id="job").replace("Fira Code, monospace", FONTS)
    return re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)  # The picture must fetch nothing.


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(draw(run_job()))
