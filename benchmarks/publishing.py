"""Prints a benchmark's tables, and with CALLWARDEN_PUBLISH=1 also writes them into docs/benchmarks.md."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
import psutil
from click.core import ParameterSource
from tabulate import tabulate

from callwarden import __version__
from callwarden.system.hardware import read_board_name

PAGE_PATH = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def format_markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Each cell is converted with `str`, so the caller formats numbers. None or a missing cell is empty."""
    padded_rows = [[*row, *[None] * (len(headers) - len(row))] for row in [headers, *rows]]
    cells = [["" if cell is None else str(cell).replace("|", r"\|") for cell in row] for row in padded_rows]
    return tabulate(cells[1:], cells[0], tablefmt="github", disable_numparse=True)


def replace_table(page: str, name: str, table: str) -> str:
    """Returns `page` with `table` between `<!-- table: NAME -->` and the next `<!-- end -->`."""
    marker = f"<!-- table: {name} -->"
    pattern = re.escape(marker) + r"(?:(?!<!--).)*<!-- end -->"
    page, match_count = re.subn(pattern, lambda _: f"{marker}\n{table}\n<!-- end -->", page, flags=re.DOTALL)
    if match_count != 1:
        raise LookupError(f"expected 1 block from {marker} to <!-- end --> in {PAGE_PATH}, found {match_count}")
    return page


def describe_conditions() -> str:
    """The CPU utilization is the whole machine's, since the previous call or the import of psutil."""
    machine = f"{psutil.cpu_count()} cores of {read_board_name()}"
    return f"Version {__version__} on {machine}, at {psutil.cpu_percent():.0f}% CPU utilization."


def publish_table(
    name: str,
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    is_complete: bool = True,
    is_timed: bool = False,
) -> None:
    """A partial run passes `is_complete=False`: its table is printed, and the page keeps that of the full run.

    With `is_timed`, a caption gives the hardware and its load, on which times depend.
    """
    table = format_markdown_table(headers, rows)
    if is_timed:
        table += f"\n\n<sub>{describe_conditions()}</sub>"
    print(f"\n{table}\n", flush=True)
    if os.environ.get("CALLWARDEN_PUBLISH") != "1":
        return
    if is_complete:
        PAGE_PATH.write_text(replace_table(PAGE_PATH.read_text(), name, table))
    else:
        click.echo(f"Table {name} was not published, since this run is not the one that the page describes.", err=True)


def has_default_options(*ignored_names: str) -> bool:
    """Whether the running click command was given no parameter other than those in `ignored_names`."""
    context = click.get_current_context()
    names = context.params.keys() - set(ignored_names)
    return all(context.get_parameter_source(name) is ParameterSource.DEFAULT for name in names)
