"""Compares one probe with one person. A decision requires a threshold that was measured on images of the same kind."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from pydantic import BaseModel
from sqlalchemy import func, select

from hfr_core.compute.mappers import BATCH_SIZE
from hfr_core.errors import ImageError, RequestError
from hfr_core.gallery.database import schema
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.photos import read_photo_image, score_photos
from hfr_core.gallery.probes import get_modality_warnings
from hfr_core.gallery.releases import get_live_release, get_release_directory, get_release_matcher, read_current_state
from hfr_core.gallery.responses import Verdict
from hfr_core.gallery.screening import Embedding, describe_outlier, embed_screened
from hfr_core.gallery.subjects import read_subject_photos
from hfr_core.imaging.faces import list_failures, prefetch_detector, raise_image_failures
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.calibration import RECALIBRATION_HINT, Calibration, load_calibration
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.similarity import compute_scores
from hfr_core.scorers.base import Side

DEFAULT_FALSE_MATCH_RATE = 1e-3  # per pair of images; the lowest measured rate applies if that is higher
MAX_FALSE_MATCH_RATE = 0.1  # per decision
# No decision is given if the probe matches significantly more than RATE_TOLERANCE times the expected fraction of a
# random cohort of enrolled subjects.
COHORT_SIZE, RATE_TOLERANCE, SIGNIFICANCE_LEVEL = 256, 3, 0.01
MATCH_NOTICE = "A match is a lead for a trained examiner, not an identification, and its absence rules nobody out."
UNCALIBRATED_MESSAGE = "the release has no calibration on enough held-out subjects and their kinds of image."


class Decision(BaseModel, frozen=True):
    """The fields of a Verdict that its audit entry also records. Without a decision, only the first two are set."""

    score: float
    match: bool | None
    threshold: float | None = None
    false_match_rate: float | None = None
    false_non_match_rate: float | None = None


class _NoDecisionError(Exception):
    """The calibration does not apply to this comparison. The message is the reason."""


def verify_probe(
    database: Database,
    actor: Actor,
    probe: ImageSource,
    against: ImageSource | str,
    false_match_rate: float | None,
    modality: str | None,
) -> Verdict:
    """Compare `probe` with a photo, or with the best-scoring in-distribution photo of the subject id `against`."""
    if false_match_rate is not None and not 0 < false_match_rate < 1:
        raise RequestError(f"A false-match rate lies between 0 and 1 (0.01 is 1%), but {false_match_rate:g} was given.")
    release, probe = get_live_release(database), probe.load_content()
    matcher = get_release_matcher(database.workspace, release)
    calibration = load_calibration(get_release_directory(database.workspace, release), release)
    photos = _load_photos(database, against)

    def record_outcome(**outcome: object) -> None:
        details = {
            "probes": [probe.sha256],
            "subject": against if isinstance(against, str) else None,
            "photos": [photo.sha256 for photo in photos],
        }
        with database.begin_write(increment_revision=False) as connection:
            append_audit_entries(connection, actor, "verify", release, {**details, **outcome})

    try:
        (probe_embedding,) = _embed_images(matcher, calibration, "probe", [probe])
        photo_embeddings = _embed_images(matcher, calibration, "gallery", photos)
    except ImageError:
        record_outcome(refused=True)
        raise
    photo_templates = np.array([embedding.template for embedding in photo_embeddings])
    scores = compute_scores(probe_embedding.template[None], photo_templates)[0]
    warnings = get_modality_warnings(matcher, modality)
    try:
        if not (calibration and calibration.reference and calibration.usable_rates):
            raise _NoDecisionError(f"{UNCALIBRATED_MESSAGE} {RECALIBRATION_HINT}")
        if warnings:
            raise _NoDecisionError("no threshold was measured for that modality.")
        if not probe_embedding.is_in_distribution:
            raise _NoDecisionError(f"the image {describe_outlier(calibration.reference, 'probe')}.")
        is_usable = [embedding.is_in_distribution for embedding in photo_embeddings]
        outlier_reason = describe_outlier(calibration.reference, "gallery")
        if not any(is_usable):
            raise _NoDecisionError(f"each photo {outlier_reason}.")
        _check_cohort(database, calibration, probe_embedding.template)
        decision = _apply_threshold(calibration, scores[is_usable], false_match_rate)
        if outlier_count := is_usable.count(False):
            warnings.append(f"{outlier_count} photo(s) are left out: each {outlier_reason}.")
    except _NoDecisionError as reason:
        decision = Decision(score=float(scores.max()), match=None)
        warnings.append(f"There is no decision, as {reason}")
    record_outcome(refused=False, **decision.model_dump(exclude_unset=True))
    return Verdict(
        release=release,
        gallery_size=read_current_state(database).gallery_size,
        case=actor.case,
        notice=MATCH_NOTICE,
        warnings=matcher.warnings + warnings,
        calibration=calibration,
        **decision.model_dump(exclude_unset=True),
    )


def _load_photos(database: Database, against: ImageSource | str) -> list[ImageSource]:
    if isinstance(against, ImageSource):
        return [against.load_content()]
    with database.begin_read() as connection:
        return [read_photo_image(connection, photo) for photo in read_subject_photos(connection, against)]


def _embed_images(
    matcher: Matcher, calibration: Calibration | None, side: Side, images: Sequence[ImageSource]
) -> list[Embedding]:
    """Raise ImageError if any of `images` is unusable."""
    prefetch_detector(images, matcher.settings.faces, matcher.portrait_views)
    reference = calibration.reference if calibration else None
    results = [
        result for batch in batched(images, BATCH_SIZE) for result in embed_screened(matcher, reference, side, batch)
    ]
    raise_image_failures(list_failures(images, results))
    return [result for result in results if isinstance(result, Embedding)]


def _check_cohort(database: Database, calibration: Calibration, probe_template: np.ndarray) -> None:
    """Test the calibrated false-match rate for this probe, on enrolled subjects, nearly all of whom are impostors."""
    from scipy.special import bdtrc

    threshold, photos = calibration.thresholds[0], schema.photos
    with database.begin_read() as connection:
        last_subject = schema.read_state(connection).last_subject
        cohort = (
            np.random.default_rng(0).choice(last_subject, min(last_subject, COHORT_SIZE), replace=False) + 1
        ).tolist()
        query = select(func.min(photos.c.number)).where(photos.c.subject.in_(cohort)).group_by(photos.c.subject)
        scores = score_photos(connection, calibration.matcher, connection.scalars(query).all(), probe_template).values()
    impostor_count = sum(score > threshold.score for score in scores) - 1  # one match may be the mate
    tolerated_rate = RATE_TOLERANCE * threshold.false_match_rate
    if impostor_count > 0 and bdtrc(impostor_count - 1, len(scores), tolerated_rate) < SIGNIFICANCE_LEVEL:
        raise _NoDecisionError(
            f"the image matches {impostor_count + 1} of {len(scores)} enrolled subjects at a false-match rate of "
            f"{threshold.false_match_rate:g}, so the calibration does not hold for it."
        )


def _apply_threshold(calibration: Calibration, scores: np.ndarray, requested_rate: float | None) -> Decision:
    """Decide on the highest of `scores`, at the lowest threshold whose false-match rate is within `requested_rate`.

    Each photo can match falsely, so a decision's rate is the per-pair rate times the number of photos (a union bound).
    """
    photo_count, score = len(scores), float(scores.max())
    rates = [round(photo_count * threshold.false_match_rate, 12) for threshold in calibration.thresholds]
    lowest_rate_text = f"lowest false-match rate that was measured for {photo_count} photo(s) is {min(1, rates[-1]):g}"
    if rates[-1] > MAX_FALSE_MATCH_RATE:
        raise _NoDecisionError(f"the {lowest_rate_text}, which is above {MAX_FALSE_MATCH_RATE:g}.")
    default_rate = max(round(photo_count * DEFAULT_FALSE_MATCH_RATE, 12), rates[-1])
    max_rate = min(MAX_FALSE_MATCH_RATE, requested_rate or default_rate)
    for rate, threshold in zip(rates, calibration.thresholds, strict=True):
        if rate <= max_rate:
            return Decision(
                score=score,
                match=score > threshold.score,
                threshold=threshold.score,
                false_match_rate=rate,
                false_non_match_rate=threshold.false_non_match_rate,
            )
    raise RequestError(f"The {lowest_rate_text}.")
