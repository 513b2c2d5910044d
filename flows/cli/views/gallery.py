"""The text form of enrollment, search, verification and erasure."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

from flows.cli.views.common import print_failures, print_warnings
from flows.terminal import print_result, print_status

if TYPE_CHECKING:
    from hfr_core.gallery.enrollment import Enrolment
    from hfr_core.gallery.erasure import Erasure, Reinstatement
    from hfr_core.gallery.responses import Answer, Batch, Candidate, Verdict
    from hfr_core.gallery.subjects import Subject, SubjectPage


def print_enrollment(result: Enrolment, subject_count: int, other_modalities: Mapping[str, int]) -> None:
    print_failures("Rejected", result.rejected)
    if counts := ", ".join(f"{count:,} {modality}" for modality, count in other_modalities.items()):
        print_result(f"Rows that are not photos, and so not for the gallery: {counts}.")
    print_result(
        f"Photos of {subject_count:,} subject(s): {result.enrolled:,} enrolled, "
        f"{result.already_enrolled:,} already there, {len(result.rejected):,} rejected. "
        f"The gallery has {result.gallery_size:,} subjects."
    )


def print_answer(result: Answer, image_names: Sequence[object] = ()) -> None:
    image_names = image_names or ["Uploaded"] * len(result.probes)
    qualifier = ", as one person" * (len(image_names) > 1)
    print_result(f"\nSearched on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC{qualifier}:")
    for name, sha256 in zip(image_names, result.probes, strict=True):
        print_result(f"  {name}, SHA-256 {sha256}")
    _print_candidates(_format_search_context(result), result.candidates)
    _print_search_notes(result)


def print_batch(result: Batch) -> None:
    print_result(_format_search_context(result))
    for probe in result.results:
        if probe.rejected:
            print_status(f"\nRejected: {probe.rejected}", "yellow")
        else:
            _print_candidates(probe.image, probe.candidates)
    _print_search_notes(result)


def print_verdict(result: Verdict) -> None:
    print_result(f"{_format_context(result)}. Score {result.score:z.3f}.")
    if result.match is None or result.calibration is None:
        print_result("No decision; the reason is below.")
    else:
        print_result(
            f"{'A match' if result.match else 'No match'} at the threshold {result.threshold:.3f}. Among "
            f"{result.calibration.subjects:,} held-out subjects, its false-match rate was at most "
            f"{result.false_match_rate:g}, and its false-non-match rate {result.false_non_match_rate:.2g}."
        )
    print_warnings([result.notice, *result.warnings])


def print_subject_page(result: SubjectPage) -> None:
    _print_photos(f"{len(result.subjects):,} of {result.gallery_size:,} subjects", result.subjects)
    if result.next:
        print_result(f"The next page: hfr subjects --after {result.next}")


def print_subject(result: Subject) -> None:
    _print_photos(f"{len(result.photos):,} photo(s)", [result])


def print_erasure(result: Erasure) -> None:
    print_result(
        f"Erased {result.subject}: {result.photos:,} photo(s), and what was stored of "
        f"{result.training_images:,} training image(s). The gallery has {result.gallery_size:,} subjects."
    )
    print_warnings(result.warnings)


def print_reinstatement(result: Reinstatement) -> None:
    print_result(f"{result.subject} can be enrolled and trained on again. Nothing that was erased is restored.")


def print_columns(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    """Print one unwrapped line per row. A Rich table would take a millisecond for each."""
    lines = [[" ".join(cell.splitlines()) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded = ("   ".join(map(set_cell_size, line, widths, strict=True)).rstrip() for line in lines)
    print_result("\n".join(["", title, *padded, ""]))


def _format_context(result: Answer | Batch | Verdict) -> str:
    return f"Case {result.case}. " * bool(result.case) + f"Release {result.release}, gallery of {result.gallery_size:,}"


def _format_search_context(result: Answer | Batch) -> str:
    return _format_context(result) + f"; {', '.join(result.filters)} excluded {result.excluded:,}" * bool(
        result.filters
    )


def _print_search_notes(result: Answer | Batch) -> None:
    for exclusion in result.exclusions:
        values = [f"{excluded.value!r} ({excluded.subject_count:,})" for excluded in exclusion.values]
        if exclusion.unlisted_value_count:
            values.append(f"and {exclusion.unlisted_value_count:,} more")
        print_result(f"Excluded by {exclusion.attribute}: {', '.join(values)}.")
    print_warnings([result.notice, *result.warnings])


def _print_candidates(title: str, candidates: Sequence[Candidate]) -> None:
    rows = ([f"{c.rank:4}", c.subject, f"{c.score:z6.3f}", _format_attributes(c.attributes)] for c in candidates)
    has_attributes = any(candidate.attributes for candidate in candidates)
    print_columns(title, ["Rank", "Subject", " Score", "Attributes" * has_attributes], rows)


def _print_photos(title: str, subjects: Sequence[Subject]) -> None:
    rows = ([s.subject, photo.name, _format_attributes(photo.attributes)] for s in subjects for photo in s.photos)
    print_columns(title, ["Subject", "Photo", "Attributes"], rows)


def _format_attributes(attributes: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in attributes.items())
