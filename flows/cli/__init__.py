"""The `hfr` command. Each command imports its dependencies itself, so that `--help` is fast."""

import logging
import signal
import sys
import threading
import traceback
import warnings
from typing import Annotated

import typer

from flows.cli.commands import datasets, evaluation, gallery, generation, operations, service, training
from flows.environment import isolate_environment, limit_thread_pools
from flows.errors import explain_error
from flows.terminal import print_result, print_status

app = typer.Typer(
    help="Find a person's photo from a sketch or an infrared image. A candidate is a lead, never an identification.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _module in (training, evaluation, datasets, generation, gallery, service, operations):
    app.add_typer(_module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_result(f"hfr {version('hfr')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


class _StatusHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_status(record.getMessage())


def _reraise_lost_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Python discards an exception that is raised in a finalizer, including a KeyboardInterrupt."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def install_signal_handlers() -> None:
    """Handle SIGTERM and SIGHUP like Ctrl-C, unless they are ignored, as under nohup."""
    sys.unraisablehook = _reraise_lost_interrupt
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)


def main() -> None:
    isolate_environment()
    limit_thread_pools()
    logging.getLogger("hfr_core").addHandler(_StatusHandler())
    logging.getLogger("hfr_core").propagate = False  # its messages may contain subject ids, so no log file gets them
    warnings.filterwarnings("ignore", module="PIL")  # hfr reports a damaged file itself
    install_signal_handlers()
    try:
        app()
    except Exception as error:  # standard error may have been redirected to the log
        message = explain_error(error)
        print_status(f"Error: {message}" if message else traceback.format_exc(), "red" if message else "")
        sys.exit(1)
