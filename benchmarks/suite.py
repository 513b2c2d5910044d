"""Time every command, route and public function, and print Markdown tables.

python -m benchmarks.suite [SCENARIO...]
"""

import re
import sys
import tempfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from typer.main import get_command

import hfr_core
from benchmarks.inputs import ScenarioContext, SharedInputs
from benchmarks.measurement import Cost
from benchmarks.scenarios import SCENARIOS, Timing
from flows.cli import app
from hfr_core.gallery.api import Gallery
from hfr_core.storage.workspace import Workspace
from serve.app import create_app

TABLE_HEADER = "| Job | Small | MB | Large | MB | Growth | Peer |\n|---|--:|--:|--:|--:|--:|---|"
SCALES = (1, 10)


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"


def format_cost(cost: Cost) -> list[str]:
    return [format_duration(cost.seconds), f"{cost.megabytes:,.0f}"]


def format_row(small: Timing, large: Timing | None) -> str:
    """Return one job's table row. The peer is compared at the largest scale at which it was measured."""
    large_cells = [*format_cost(large.cost), f"{large.cost.seconds / small.cost.seconds:.1f}x"] if large else [""] * 3
    _, cost, peer = large if large and large.peer else small
    comparison = f"{peer[0]}: {format_duration(peer[1])}, or {peer[1] / cost.seconds:.2g}x hfr's" if peer else ""
    return f"| {' | '.join([small.job, *format_cost(small.cost), *large_cells, comparison])} |"


def list_interfaces(directory: Path) -> Iterator[str]:
    """Yield the name of each command, route and public function. `directory` is used for an empty gallery."""
    for name, command in get_command(app).commands.items():  # type: ignore[attr-defined]
        yield from (f"hfr {name} {subcommand}".strip() for subcommand in getattr(command, "commands", [""]))
    for path, methods in create_app(hfr_core.open_gallery(Workspace(directory))).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    yield from (f"gallery.{name}" for name in vars(Gallery) if not name.startswith("_"))
    yield from ("matcher.score", *(name for name in hfr_core.__all__ if name.islower()))


def main(*scenario_names: str) -> None:
    if set(scenario_names) - SCENARIOS.keys():
        sys.exit(f"The scenarios are: {', '.join(SCENARIOS)}.")
    timed_interfaces = set()
    with tempfile.TemporaryDirectory() as shared_directory:
        inputs = SharedInputs(Path(shared_directory))
        for name in scenario_names or SCENARIOS:
            title, run_scenario = SCENARIOS[name]
            timings_by_scale = []
            for scale in SCALES:
                with tempfile.TemporaryDirectory() as directory:
                    timings_by_scale.append(list(run_scenario(ScenarioContext(inputs, Path(directory), scale))))
            rows = [format_row(*pair) for pair in zip_longest(*timings_by_scale)]
            print(f"### {title}", "", TABLE_HEADER, *rows, "", sep="\n", flush=True)
            timed_interfaces |= {re.split("`| --", timing.job)[1] for timing in timings_by_scale[0]}
        if not scenario_names and (missing := set(list_interfaces(inputs.directory)) - timed_interfaces):
            sys.exit(f"Not timed: {', '.join(sorted(missing))}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
