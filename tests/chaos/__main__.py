import contextlib
import shutil
import tempfile

import click

from tests.chaos.storm import survive
from tests.support.agents import Lab
from tests.support.etcd import EtcdCluster


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--faults", default=200, type=click.IntRange(1), show_default=True)
@click.option("--seed", default=0, show_default=True, help="Chooses the faults.")
@click.option("--no-etcd", is_flag=True, help="Use the embedded coordinator, and strike its host too.")
def main(faults, seed, no_etcd):
    """Runs a checkpointing DDP job on three nodes and three etcd members through random faults."""
    folder = tempfile.mkdtemp(prefix="chaos-")
    click.echo(f"logs are in {folder}, and stay there if the job does not survive")
    with (
        contextlib.closing(Lab(folder)) as lab,
        contextlib.nullcontext() if no_etcd else EtcdCluster(lab.folder, size=3) as etcd,
    ):
        survive(lab, etcd, faults, seed, click.echo)
    shutil.rmtree(folder)


main(prog_name="bin/chaos")
