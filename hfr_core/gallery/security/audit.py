"""Verifies the audit log's hash chain, and writes and reads its exports."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Connection

from hfr_core.datasets.tables import write_csv
from hfr_core.errors import HfrError
from hfr_core.gallery.database.audit_log import Entry, compute_chained_hash, is_next_entry, read_audit_rows
from hfr_core.gallery.database.schema import read_state
from hfr_core.storage.atomic_writes import open_atomic


class AuditCheck(BaseModel):
    entries: int
    intact: bool
    problems: list[str]
    anchor: str


def verify_audit_log(connection: Connection, anchor: str | None = None) -> AuditCheck:
    """Check the hash chain.

    `anchor` is the `anchor` of an earlier check. Without it, a log whose hashes were all recomputed appears intact.
    """
    if anchor and not re.fullmatch(r"0:|\d+:[0-9a-f]{64}", anchor):
        raise HfrError(
            "An anchor is an entry's number, a colon and all 64 digits of its hash, as `hfr audit` prints it."
        )
    state, last_number, last_hash, problems = read_state(connection), 0, "", []
    has_anchor = anchor in (None, "0:")
    for number, entry_json, stored_hash in read_audit_rows(connection):
        if number != last_number + 1:
            problems.append(f"Entries are missing after entry {last_number}.")
        elif stored_hash != compute_chained_hash(last_hash, entry_json):
            problems.append(f"Entry {number} was changed.")
        last_number, last_hash = number, stored_hash
        has_anchor |= anchor == f"{last_number}:{last_hash}"
    if (last_number, last_hash) != (state.last_entry, state.last_hash):
        problems.append(f"The log should end with entry {state.last_entry}, which is missing or was changed.")
    if not has_anchor:
        problems.append("The log does not hold the anchor: it was rewritten or truncated, or the anchor is mistyped.")
    return AuditCheck(entries=last_number, intact=not problems, problems=problems, anchor=f"{last_number}:{last_hash}")


def export_audit_log(entries: Iterable[Entry], path: Path) -> int:
    """Write `entries` to the new file `path`, and return their number. It identifies people, so its mode is 0600."""
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise HfrError(f"The name of an audit export ends in .jsonl or .csv, but `out=` is {path}.")
    if path.exists():  # an earlier export may be the only evidence of the log's past content
        raise HfrError(f"{path} exists. Choose another name.")
    is_csv, entry_count = path.suffix.lower() == ".csv", 0
    with open_atomic(path) as temporary_file:
        os.fchmod(temporary_file.fileno(), 0o600)
        file = io.TextIOWrapper(temporary_file, "utf-8-sig" if is_csv else "ascii", newline="")
        write_csv(file, [list(Entry.model_fields)] * is_csv)
        for entry in entries:
            entry_count += 1
            if is_csv:
                write_csv(
                    file,
                    [list((dict(entry) | {"details": json.dumps(entry.details, ensure_ascii=False)}).values())],
                )
            else:
                file.write(json.dumps(dict(entry)) + "\n")
        file.detach()
    return entry_count


def read_audit_export(path: Path) -> Iterator[Entry]:
    """Yield the entries of a complete export. CSV does not preserve the exact text, so its hashes are unchecked."""
    is_csv, last_hash = path.suffix.lower() == ".csv", ""
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            rows = map(_parse_csv_row, csv.DictReader(file)) if is_csv else map(json.loads, filter(str.strip, file))
            for number, entry in enumerate(map(Entry.model_validate, rows), start=1):
                if entry.number != number or not (is_csv or is_next_entry(last_hash, entry)):
                    raise HfrError(
                        f"Entry {number} of {path} is missing or was changed. Export the log without `case=`."
                    )
                last_hash = entry.hash
                yield entry
        except HfrError:
            raise
        except (ValueError, TypeError, KeyError, csv.Error):
            raise HfrError(f"{path} is damaged, or is not an audit export of `hfr audit`.") from None


def _parse_csv_row(row: Mapping[str, str]) -> dict[str, Any]:
    return {name: value or None for name, value in row.items()} | {"details": json.loads(row["details"])}
