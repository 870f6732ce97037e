"""Runs benchmarks and prints their table."""

import importlib
import pkgutil

import click

import benchmarks

NAMES = [m.name[6:] for m in pkgutil.iter_modules(benchmarks.__path__) if m.name.startswith("bench_")]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(names):
    for name in names or NAMES:
        for row in importlib.import_module(f"benchmarks.bench_{name}").run():
            print(row, row.ratio, row.met, flush=True)


main()
