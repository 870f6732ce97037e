"""`elaunchctl report`."""

from pathlib import Path

import click

from elaunch.errors import ConfigError


@click.command()
@click.argument("folders", nargs=-1, metavar="[FOLDER]...", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--run", metavar="NAME", help="A job id or a run, when there are several.  [default: the latest]"
)
@click.option(
    "--html", metavar="FILE", type=click.Path(path_type=Path), help="Also write a page with a timeline."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
def report(folders: tuple[Path, ...], run: str | None, html: Path | None, as_json: bool) -> None:
    """Print a job's goodput, and each restart's cause and cost.

    FOLDER is the job's --log-dir, by default the current folder. Give one for each node that has its own. The job
    may have ended, been killed or still be running.
    """
    # Every verb of elaunchctl imports this module.
    from elaunch.report.accounting import read_history
    from elaunch.report.page import page_of
    from elaunch.report.text import json_of, text_of

    history = read_history(folders or [Path()], run)
    if html:
        try:
            html.expanduser().write_text(page_of(history), encoding="utf-8")
        except OSError as error:
            raise ConfigError(
                f"cannot write {html} ({error.strerror}): give --html a writable file"
            ) from None
    click.echo(json_of(history) if as_json else text_of(history))
