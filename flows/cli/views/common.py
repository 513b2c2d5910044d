"""Output that all views share: JSON, tables and lists of failed images."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from flows.errors import translate_parameters
from flows.terminal import STDOUT, get_console, print_result, print_status, strip_control_characters
from hfr_core.errors import format_list
from hfr_core.storage.atomic_writes import format_json

if TYPE_CHECKING:
    from pydantic import BaseModel

    from hfr_core.datasets.manifests import FailedImage


def print_output[Result: BaseModel](
    result: Result, print_text: Callable[[Result], None], as_json: bool, **extra_fields: Any
) -> None:
    """Print `result` with `print_text`, or else as JSON with `extra_fields` added."""
    if as_json:
        print_json(**result.model_dump(mode="json", by_alias=True), **extra_fields)
    else:
        print_text(result)


def print_json(**fields: Any) -> None:
    print_result(format_json(fields).rstrip())


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_result(translate_parameters(warning))


def print_failures(heading: str, failures: Sequence[FailedImage]) -> None:
    if failures:
        print_status(format_list(heading, list(map(str, failures))), "yellow")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(strip_control_characters(name), justify="right" if name else "left", overflow="fold")
    for row in rows:
        table.add_row(*(strip_control_characters(str(cell)) for cell in row))
    print_result(f"\n{title}")
    get_console(STDOUT).print(table)
    print_result("")
