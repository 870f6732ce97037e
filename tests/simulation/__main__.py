"""Runs seeds through the simulator, or replays one."""

import gc
import multiprocessing
import sys
import time
import traceback
import warnings
from functools import partial

import click

from tests.simulation import seeds as rendezvous
from tests.simulation.checkpoints import seeds as checkpoints
from tests.simulation.moving import seeds as moving
from tests.simulation.roles import seeds as roles

_SHOWN_FAILURES = 20


def failure_of(run_seed, seed):
    try:
        run_seed(seed)
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}"
    return None


def replay(run_seed, seed):
    transcript = []
    try:
        run_seed(seed, transcript)
    except Exception:
        click.echo("\n".join([*transcript, traceback.format_exc()]))
        sys.exit(1)
    click.echo("\n".join([*transcript, f"seed {seed} passed every check"]))


@click.command(help=__doc__)
@click.option(
    "--seeds", type=click.IntRange(1), default=1000, show_default=True, help="How many seeds to run."
)
@click.option("--first", type=click.IntRange(0), default=0, show_default=True, help="The first of them.")
@click.option(
    "--jobs", type=click.IntRange(1), default=1, show_default=True, help="Processes to run them in."
)
@click.option("--seed", type=click.IntRange(0), help="Replay this one seed, and print its transcript.")
@click.option("--checkpoints", "saves", is_flag=True, help="Run jobs that save, and break their storage too.")
@click.option("--moving", "moves", is_flag=True, help="Run jobs without etcd, and split their network.")
@click.option("--roles", "has_roles", is_flag=True, help="Run jobs of several roles.")
def main(seeds, first, jobs, seed, saves, moves, has_roles):
    if saves + moves + has_roles > 1:
        raise click.UsageError("--checkpoints, --moving and --roles exclude each other.")
    run_seed = (checkpoints if saves else moving if moves else roles if has_roles else rendezvous).run_seed
    if seed is not None:
        replay(run_seed, seed)
        return
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # a node may die at any moment
    gc.freeze()
    gc.set_threshold(100_000)  # a seed makes many cycles, and they are all garbage at its end
    began_at, failures = time.monotonic(), 0
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for failure in filter(
            None, pool.imap(partial(failure_of, run_seed), range(first, first + seeds), chunksize=50)
        ):
            failures += 1
            if failures <= _SHOWN_FAILURES:
                click.echo(failure)
    click.echo(f"{seeds} seeds from {first}: {failures} failed, in {time.monotonic() - began_at:.0f} s")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
