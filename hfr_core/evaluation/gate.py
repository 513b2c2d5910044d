"""The gate of retraining: a challenger must beat the champion on subjects that neither was trained on."""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.config.schema import Settings
from hfr_core.datasets.mates import select_probes_with_valid_mates
from hfr_core.evaluation.aggregation import format_caption, summarize_folds
from hfr_core.evaluation.intervals import UnpairedError, compare_paired
from hfr_core.evaluation.model_selection import OBJECTIVE
from hfr_core.evaluation.scoring import EvaluationOutcome, score_matcher
from hfr_core.evaluation.trials import select_mated_probes
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.hashing import compute_content_hash

SYNTHETIC_MESSAGE = "It was trained or tested on synthetic faces, so it cannot replace a champion trained on real ones."
NOT_INFERIOR_MESSAGE = "It is not significantly worse, and the champion was trained on an erased subject."
INCONCLUSIVE_MESSAGE = "Its MRR gain is not significant, so it is not promoted automatically."
LOST_RATES_MESSAGE = "`hfr verify` would lose the false-match rate(s) {}, so it is not promoted automatically."
# The non-inferiority margin in MRR. On few subjects, the confidence interval alone would allow far more.
MAX_MRR_DEFICIT = 0.1


class GateDecision(BaseModel):
    """It contains no subject id, so it can be logged to MLflow and Prefect."""

    passed: bool
    is_promotable: bool = False  # automatically, without a manual decision
    reason: str
    subjects: int = 0  # in the comparison
    challenger: dict[str, float] = {}
    champion: dict[str, float] = {}
    interval: list[float] | None = None  # 95%, of the challenger's MRR gain

    def format_interval(self) -> str:
        return "The 95% interval of its MRR gain is {:+.3f} to {:+.3f}.".format(*self.interval) if self.interval else ""


def run_gate(
    challenger: EvaluationOutcome,
    champion: Matcher,
    settings: Settings,
    mapper: Mapper = map_in_threads,
    has_erased: bool = False,
    lost_rates: Collection[float] = (),
) -> GateDecision:
    """Compare the `challenger`'s held-out result with `champion`, excluding the champion's training subjects.

    `has_erased` is true if the champion was trained on an erased subject. `lost_rates` are the false-match rates at
    which the champion is calibrated and the challenger is not.
    """
    if challenger.synthetic and not champion.training.synthetic:
        return GateDecision(passed=False, reason=SYNTHETIC_MESSAGE)
    champion_subjects, limits = set(champion.training.subjects), settings.retraining
    samples = [sample for sample in challenger.samples if compute_content_hash(sample.subject) not in champion_subjects]
    probes = (select_probes_with_valid_mates if challenger.scores.excludes_sources else select_mated_probes)(samples)
    if (subject_count := len({probe.subject for probe in probes})) < limits.least_subjects:
        reason = (
            f"Only {subject_count} held-out subject(s) are new to both models"
            f"{' and have a mate other than the source' * challenger.scores.excludes_sources}; "
            f"least_subjects is {limits.least_subjects}."
        )
        return GateDecision(passed=False, reason=reason, subjects=subject_count)
    score_samples = partial(score_matcher, samples=samples, mapper=mapper, one_photo=settings.protocol.one_photo)
    if len(samples) < len(challenger.samples):
        assert challenger.matcher
        challenger = score_samples(challenger.matcher)
    folds, champion_folds = [challenger.scores], [score_samples(champion).scores]
    metrics, champion_metrics = (summarize_folds(each, settings.report).metrics for each in (folds, champion_folds))
    gain, interval = metrics[OBJECTIVE] - champion_metrics[OBJECTIVE], None
    with suppress(UnpairedError):  # the galleries differ if only one of the two takes images as pre-cropped
        interval = compare_paired(folds, champion_folds, settings.report).intervals.get(OBJECTIVE)
    low, high = interval or (-math.inf, math.inf)
    is_better, is_replacement = gain > limits.least_gain, has_erased and high >= 0 and gain >= -MAX_MRR_DEFICIT
    blockers = [INCONCLUSIVE_MESSAGE] * (is_better and low <= 0 and not is_replacement)
    if (passed := is_better or is_replacement) and lost_rates:
        blockers.append(LOST_RATES_MESSAGE.format(", ".join(f"{rate:g}" for rate in sorted(lost_rates))))
    verdict = "Better" if is_better else "Too little better" if gain > 0 else "Worse" if gain else "No better"
    reason = (
        f"{verdict} than the champion {champion.id}: MRR {metrics[OBJECTIVE]:.4f} against "
        f"{champion_metrics[OBJECTIVE]:.4f}, on {subject_count:,} subjects new to both. "
        f"{format_caption(folds, challenger.synthetic)}."
    )
    return GateDecision(
        passed=passed,
        is_promotable=passed and not blockers,
        reason=" ".join([reason, *[NOT_INFERIOR_MESSAGE] * is_replacement, *blockers]),
        subjects=subject_count,
        challenger=metrics,
        champion=champion_metrics,
        interval=interval,
    )
