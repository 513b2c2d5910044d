"""The library names parameters in its messages, and the command line shows them as flags."""

import ast
import errno
import io
import re

import pytest
from rich.console import Console
from typer.main import get_command

from flows import terminal
from flows.cli import app
from flows.errors import PARAMETER_FLAGS, explain_error, translate_parameters
from hfr_core.errors import HfrError
from tests.support.paths import ROOT


def list_cli_parameters(command):
    """Return the flags and the upper-case argument names of `command` and its subcommands."""
    names = {name if name.startswith("-") else name.upper() for parameter in command.params for name in parameter.opts}
    return names.union(*map(list_cli_parameters, getattr(command, "commands", {}).values()))


def list_strings(node):
    """Yield the line number and text of each string literal. An f-string counts as one, with {} for each field."""
    if isinstance(node, ast.JoinedStr):
        yield node.lineno, "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        children = [part for part in node.values if not isinstance(part, ast.Constant)]
    else:
        children = ast.iter_child_nodes(node)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.lineno, node.value
    for child in children:
        yield from list_strings(child)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pass `splits=` or `train=`.", "Pass --splits or --train."),
        ("`landmark_error=`", "--landmark-error"),
        ("`patterns=`, `lists=`, `audit_export=`, `manifest=`", "--pattern, --list, --audit, MANIFEST"),
        ("`cropped=True`", "--cropped"),
        ('`preset="dvg"`', "--preset dvg"),
        ('`name="my model"`', "--name 'my model'"),
        ("`unmated=0.5`", "--unmated 0.5"),
        ("`out=FILE`", "--out FILE"),
        ("`settings=`", "--set"),
        ('`settings={"skip_failed": true}`', "--set skip_failed=true"),
        ('`settings={"scorer.kind": "lda"}`', "--set scorer.kind=lda"),
        ('`settings={"rungs": [0.5, 1]}`', "--set rungs='[0.5, 1]'"),
        ('`settings={"pca": N}`', "--set pca=N"),
    ],
)
def test_translate_parameters_produces_flags(text, expected):
    assert translate_parameters(text) == expected


@pytest.mark.parametrize("text", ["`side=`", "`filename=x`", "`preset`", "preset=dvg", "`hfr run --set pca=3`"])
def test_translate_parameters_leaves_other_text_unchanged(text):
    assert translate_parameters(text) == text


def test_explain_error_translates_parameters():
    assert explain_error(HfrError("No face. Pass `cropped=True`.")) == "No face. Pass --cropped."


@pytest.mark.parametrize(
    ("code", "expected"),
    [(errno.ENOSPC, "The disk of a/b is full"), (errno.ENOTDIR, "as a directory"), (errno.EACCES, "a/b: reason.")],
)
def test_explain_error_names_file_of_os_error(code, expected):
    assert expected in explain_error(OSError(code, "reason", "a/b"))


def test_print_status_translates_parameters(monkeypatch):
    output = io.StringIO()
    monkeypatch.setattr(terminal, "get_console", lambda stream: Console(file=output))
    terminal.print_status("Pass `cropped=True`.")
    assert output.getvalue() == "Pass --cropped.\n"


def test_translated_flags_exist_in_cli():
    assert set(PARAMETER_FLAGS.values()) - list_cli_parameters(get_command(app)) == set()


def test_library_strings_name_no_cli_flag():
    """Only hfr's own flags count: the library also has CSS variables and the flags of other programs."""
    cli_flags = list_cli_parameters(get_command(app))
    paths = [path for package in ("hfr_core", "serve") for path in (ROOT / package).rglob("*.py")]
    violations = [
        f"{path.relative_to(ROOT)}:{line_number}: {flag}"
        for path in paths
        for line_number, text in list_strings(ast.parse(path.read_text()))
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", re.sub(r"`hfr\s[^`]*`", "", text))
        if flag in cli_flags
    ]
    assert paths
    assert violations == []
