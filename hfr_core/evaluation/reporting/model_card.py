"""A model's card, which states its data, accuracy and limits without any subject id, and its calibration."""

import re
from typing import NamedTuple, Self

from hfr_core.config.schema import BackboneSettings, ChannelSettings, NetworkSettings
from hfr_core.datasets.tables import format_markdown_table
from hfr_core.evaluation.reporting.report import Report
from hfr_core.evaluation.reporting.summary import SAME_PICTURE_WARNING, ReportSummary
from hfr_core.evaluation.reporting.tables import build_tables
from hfr_core.evaluation.thresholds import compute_calibration
from hfr_core.matching.calibration import Calibration
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.locations import Location, is_file

CARD_FILE = "card.md"
UNMEASURED_MESSAGE = (
    "Not measured. `hfr evaluate MANIFEST --model DIR` measures it on subjects that it was not trained on."
)


class ModelMetadata(NamedTuple):
    """The card and the calibration, which come from the same evaluation."""

    card: str
    calibration: Calibration

    @classmethod
    def from_report(cls, matcher: Matcher, dataset_name: str, report: Report) -> Self:
        return cls(render_card(matcher, dataset_name, report), compute_calibration(report.record, matcher.id))

    def save(self, directory: Location) -> None:
        write_file(directory / CARD_FILE, self.card)
        self.calibration.save(directory)


def render_card(matcher: Matcher, dataset_name: str = "a manifest", report: ReportSummary | None = None) -> str:
    """Return the card as Markdown. `dataset_name` is that of the training set."""
    training, settings = matcher.training, matcher.settings
    lines = [
        f"# Model {matcher.id}",
        "",
        "It ranks photos by their similarity to a probe image. A candidate is a lead, never an identification.",
        "",
        "## Data",
        "",
        f"- Trained on {len(training.images):,} {'synthetic ' * training.synthetic}images of "
        f"{len(training.subjects):,} subjects, from {_escape_markdown(dataset_name)} "
        f"(fingerprint {training.fingerprint}).",
        f"- Modalities seen: {_escape_markdown(', '.join(training.modalities))}.",
        "",
        "## Method",
        "",
        *(f"- {_describe_channel(name, channel)}" for name, channel in settings.channels.items()),
        f"- A template has {matcher.template_length:,} dimensions. `matcher.json` has every setting.",
        "",
        "## Protocol and accuracy",
        "",
        *(_describe_accuracy(report) if report else [UNMEASURED_MESSAGE]),
        "",
        "## Licence of the weights",
        "",
        *(
            f"- The channel {name} started from {_escape_markdown(origin.get('backbone', 'an ONNX model'))}: "
            f"{_escape_markdown(origin['licence'])}."
            for name, origin in training.pretrained.items()
            if "licence" in origin
        ),
        *(() if training.pretrained else ["- It has no pretrained weights."]),
        "- The learned weights derive from the training images, and are bound by their terms.",
        "",
        "## Limits",
        "",
        *(f"- {warning}" for warning in matcher.warnings),
        "- Nothing is known of other modalities, artists, cameras or populations than those above.",
        "- Accuracy falls as the gallery grows, and is far lower for composites from memory than for viewed sketches.",
        "- It may rely on hair and outline, which a viewed sketch shares with the photo and a composite does not.",
        "- Scores are not probabilities, and are comparable only within this model.",
        "- Its weights can leak information about the training faces, and need the same protection.",
    ]
    return "\n".join(lines) + "\n"


def load_card(directory: Location, matcher: Matcher) -> str | bytes:
    """Return the card in `directory`, or render a new one if there is none."""
    return (directory / CARD_FILE).read_bytes() if is_file(directory / CARD_FILE) else render_card(matcher)


def _describe_channel(name: str, channel: ChannelSettings) -> str:
    feature, description = channel.feature, _escape_markdown(channel.feature.kind)
    if isinstance(feature, NetworkSettings):
        state = f"fine-tuned for {feature.tuning.steps:,} steps" if feature.tuning.steps else "frozen"
        description = f"{_escape_markdown(feature.backbone)}{', inner maps' * bool(feature.maps)}, {state}"
    elif isinstance(feature, BackboneSettings):
        description += f" ({_escape_markdown(feature.backbone)})"
    scorer = _escape_markdown(channel.scorer.kind)
    return f"The channel {name}: the feature {description}; the scorer {scorer}; weight {channel.weight}."


def _describe_accuracy(report: ReportSummary) -> list[str]:
    tables = build_tables(report)
    table = tables["rates"]
    lines = [
        f"Protocol: {_escape_markdown(report.conditions.protocol)}. {report.caption}. {table.note}",
        "",
        *format_markdown_table(table.header, table.rows),
    ]
    if modalities := tables.get("modalities"):
        header = list(map(_escape_markdown, modalities.header))
        lines += ["", f"{modalities.title}:", "", *format_markdown_table(header, modalities.rows)]
    return lines + ["", SAME_PICTURE_WARNING] * report.same_picture


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>\[\]|&~$]", r"\\\g<0>", " ".join(text.split()))
