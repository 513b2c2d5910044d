"""The curves of a report, as raster and vector graphics."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from scipy.special import ndtr, ndtri

from hfr_core.evaluation.aggregation import (
    Curve,
    compute_cmc_curve,
    compute_det_curve,
    compute_open_set_curve,
    compute_roc_curve,
)
from hfr_core.evaluation.metrics import Scores

# Journals reject Type 3 fonts, and a model's name must not be parsed as a formula.
STYLE: dict[Any, Any] = {"pdf.fonttype": 42, "svg.fonttype": "none", "text.parse_math": False}
REPRODUCIBLE_METADATA = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
PERCENT_FORMATTER = FuncFormatter(lambda fraction, _: f"{100 * fraction:g}%")
DET_TICKS = np.array([1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95])


class Plot(NamedTuple):
    title: str
    axis_labels: tuple[str, str]
    csv_columns: tuple[str, str]
    compute_curve: Callable[[Sequence[Scores]], Curve]
    configure_axes: Callable[[Axes, Sequence[Curve]], None]
    legend_location: Literal["lower right", "upper right"] = "lower right"

    def render(self, curves: Mapping[str, Curve], caption: str, formats: Sequence[str] = ("png",)) -> dict[str, bytes]:
        """Draw one or two `curves`, keyed by their systems' names. Return the file in each of `formats`."""
        with matplotlib.rc_context({**STYLE, "svg.hashsalt": self.title}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure = Figure(figsize=(6, 4.2))
            figure.subplots_adjust(left=0.14, right=0.96, bottom=0.13, top=0.86)
            axes = figure.subplots(subplot_kw={"xlabel": self.axis_labels[0], "ylabel": self.axis_labels[1]})
            styled_curves = zip(curves.values(), ("-", "--"), strict=False)
            lines = [axes.step(*curve, style, where="post", linewidth=2)[0] for curve, style in styled_curves]
            self.configure_axes(axes, list(curves.values()))
            axes.yaxis.set_major_formatter(PERCENT_FORMATTER)
            axes.set_title(f"{self.title}\n{caption}", fontsize=10, wrap=True)
            axes.grid(alpha=0.3)
            if len(lines) > 1:
                axes.legend(lines, list(curves), loc=self.legend_location)
            return {file_format: _encode_figure(figure, file_format) for file_format in formats}


def _configure_rank_axes(axes: Axes, curves: Sequence[Curve]) -> None:
    max_rank = max(ranks[-1] for ranks, _ in curves)
    ticks = MaxNLocator(integer=True, steps=[1, 2, 5]).tick_values(0, max_rank)
    axes.set_xticks([1, *(rank for rank in ticks if 1 < rank <= max_rank)])
    _fit_y_limits(axes, curves)


def _configure_log_axes(axes: Axes, curves: Sequence[Curve]) -> None:
    axes.set_xscale("log")
    axes.xaxis.set(major_formatter=PERCENT_FORMATTER, minor_formatter=NullFormatter())
    _fit_y_limits(axes, curves)


def _fit_y_limits(axes: Axes, curves: Sequence[Curve]) -> None:
    """Span the smallest range of whole tenths that contains `curves`."""
    rates = np.concatenate([rates for _, rates in curves])
    low = min(np.floor(10 * rates.min()) / 10, 0.9)
    high = max(np.ceil(10 * rates.max()) / 10, low + 0.1)
    axes.set_ylim(low - (high - low) / 50, high + (high - low) / 50)


def _configure_probit_axes(axes: Axes, curves: Sequence[Curve]) -> None:
    """On probit axes, Gaussian scores give a straight line, and a rate of zero lies outside the plot."""
    transforms = (lambda rate: ndtri(np.clip(rate, 1e-9, 1 - 1e-9)), ndtr)
    axes.set_xscale("function", functions=transforms)
    axes.set_yscale("function", functions=transforms)
    fars, frrs = (np.concatenate(column) for column in zip(*curves, strict=True))
    min_frr = np.min(frrs, where=frrs > 0, initial=0.01) / 2
    axes.set(xticks=DET_TICKS, yticks=DET_TICKS)
    axes.set(xlim=(min(fars.min(), 0.01), 0.5), ylim=(min_frr, np.clip(1.1 * frrs.max(), 0.5, 0.99)))
    axes.xaxis.set_major_formatter(PERCENT_FORMATTER)
    if not frrs.any():
        axes.text(0.5, 0.5, "No mate is rejected at any of these rates", ha="center", transform=axes.transAxes)


def _encode_figure(figure: Figure, file_format: str) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=120, metadata=REPRODUCIBLE_METADATA[file_format])
    return buffer.getvalue()


PLOTS = {
    "cmc": Plot(
        "Cumulative match",
        ("Rank", "Mates found"),
        ("rank", "identification_rate"),
        compute_cmc_curve,
        _configure_rank_axes,
    ),
    "roc": Plot(
        "Verification (ROC)",
        ("False-accept rate", "Mates accepted"),
        ("false_accept_rate", "verification_rate"),
        compute_roc_curve,
        _configure_log_axes,
    ),
    "det": Plot(
        "Detection error trade-off",
        ("False-accept rate", "False-reject rate"),
        ("false_accept_rate", "false_reject_rate"),
        compute_det_curve,
        _configure_probit_axes,
        "upper right",
    ),
    "open-set": Plot(
        "Open-set identification",
        ("Searches without a mate that give a candidate (FPIR)", "Mates missed at rank 1 (FNIR)"),
        ("fpir", "fnir"),
        compute_open_set_curve,
        _configure_log_axes,
        "upper right",
    ),
}
