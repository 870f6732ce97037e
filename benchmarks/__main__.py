"""Runs benchmarks beside their peers, and writes the page that shows them."""

import importlib
import sys

import click

from benchmarks import page
from benchmarks.launchers import QUICK


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1, type=click.Choice(list(page.TITLES)))
@click.option(
    "--write", is_flag=True, help="Put the results of the named benchmarks into docs/reference/benchmarks.md."
)
def main(names, write):
    """Runs the named benchmarks. Without names, runs all and rewrites docs/reference/benchmarks.md.

    Keep the machine otherwise idle. The status is 1 if a target is missed. ELAUNCH_BENCH_QUICK=1 makes the long
    ones short, and writes nothing.
    """
    missed = False
    for name in names or page.TITLES:
        rows = []
        for row in importlib.import_module(f"benchmarks.bench_{name}").run():
            print(page.table_line(row), flush=True)
            rows.append(row)
        missed |= any(row.met is False for row in rows)
        if (write or not names) and not QUICK:
            page.update(name, rows)
    sys.exit(missed)


if __name__ == "__main__":
    main(prog_name="bin/bench")
