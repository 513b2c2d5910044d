"""`StoredFormat` distinguishes a newer format from a damaged file."""

import json
from pathlib import Path

import pytest

from hfr_core.errors import HfrError, StoreError
from hfr_core.storage.versioned_json import StoredFormat

FORMAT, PATH = StoredFormat("report", 3, "Evaluate again."), Path("report.json")
DAMAGED_MESSAGE = r"^report\.json is damaged\. Evaluate again\.$"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_current_and_older_versions_are_parsed(version):
    with FORMAT.parse(PATH, json.dumps(expected := {"format": version, "name": "é"}).encode()) as document:
        assert document == expected


def test_newer_version_asks_for_upgrade():
    with (
        pytest.raises(HfrError, match=r"^report\.json has report format 4; upgrade hfr"),
        FORMAT.parse(PATH, b'{"format": 4}'),
    ):
        pass


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\xff", b'{"format": 1', b"[]", b"null", b"{}"),
        *(b'{"format": %s}' % value for value in (b"0", b"-1", b"1.5", b"9.5", b'"1"', b"null", b"true", b"NaN")),
        pytest.param(b"[" * 1_000_000, id="deeply nested"),
    ],
)
def test_malformed_document_is_damaged(content):
    with pytest.raises(HfrError, match=DAMAGED_MESSAGE), FORMAT.parse(PATH, content):
        pass


@pytest.mark.parametrize("error", [KeyError("name"), ValueError(), TypeError(), EOFError(), FileNotFoundError()])
def test_malformed_data_in_block_is_damaged(error):
    with pytest.raises(HfrError, match=DAMAGED_MESSAGE), FORMAT.parse(PATH, b'{"format": 1}'):
        raise error


@pytest.mark.parametrize("error", [StoreError("unreachable"), PermissionError(), MemoryError(), KeyboardInterrupt()])
def test_other_error_in_block_propagates(error):
    with pytest.raises(type(error)) as raised, FORMAT.parse(PATH, b'{"format": 1}'):
        raise error
    assert raised.value is error


def test_custom_decoder_is_used_and_its_errors_are_translated():
    def decode_header(content):
        return {"format": content[0]}

    with FORMAT.parse(PATH, b"\2", decode_header) as document:
        assert document == {"format": 2}
    with pytest.raises(HfrError, match=DAMAGED_MESSAGE), FORMAT.parse(PATH, b"", decode_header):
        pass
