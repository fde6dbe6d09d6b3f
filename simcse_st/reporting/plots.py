"""Plots for model cards, reports and sweeps. Each function returns a PNG image as bytes."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from simcse_st.runs import Run

SERIES_COLORS = ("#1f6fb2", "#d9822b", "#5a9367")
# tab10's gray is omitted, because gray marks the topics that have no color.
_TAB10_COLORS = colormaps["tab10"]([0, 1, 2, 3, 4, 5, 6, 8, 9])
TOPIC_COLORS = [to_hex(color) for color in (*_TAB10_COLORS, "#393b79", "#8c6d31", "k")]
_RC_PARAMS: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # labels are user text, which may contain dollar signs
}


def plot_dev_curve(run: Run) -> bytes:
    """Plot the dev metric by step, with the best step and the base model's score. `run` must have dev scores."""
    assert run.dev is not None
    assert run.dev.start is not None
    y_label = f"{run.dev.trained.metric.title} on dev"
    return _plot_training_curve(run.dev_curve, y_label, run.best_step, run.dev.start.headline)


def plot_loss_curve(run: Run) -> bytes:
    """Plot the training loss by step, with the best step marked."""
    return _plot_training_curve(run.loss_curve, "training loss", run.best_step)


def plot_cosines_by_score(cosines: np.ndarray, scores: np.ndarray) -> bytes:
    """Draw a violin plot of cosines for each of five bins of the reference score.

    Args:
        cosines: The cosine similarity of each pair, of shape [pair_count].
        scores: The reference score of each pair, in [0, 1].
    """
    bin_indices = np.minimum((5 * scores + 1e-5).astype(int), 4)
    nonempty_bins = np.unique(bin_indices)
    buffer = io.BytesIO()
    with _render_axes(buffer, "gold rating, on a scale of 0 to 5", "cosine") as axes:
        axes.violinplot([cosines[bin_indices == index] for index in nonempty_bins], nonempty_bins, showmedians=True)
        axes.set_xticks(nonempty_bins, [f"{index} to {index + 1}" for index in nonempty_bins])
    return buffer.getvalue()


def plot_cosine_histograms(histograms: Mapping[str, np.ndarray]) -> bytes:
    """Overlay the normalized histograms of pairwise cosines.

    Args:
        histograms: Pair counts in equal bins over [-1, 1], by model name.
    """
    buffer = io.BytesIO()
    with _render_axes(buffer, "cosine of two distinct sentences", "share of pairs") as axes:
        for (name, counts), color in zip(histograms.items(), SERIES_COLORS, strict=False):
            bin_edges = np.linspace(-1, 1, len(counts) + 1)
            axes.stairs(counts / counts.sum(), bin_edges, fill=True, alpha=0.6, color=color, label=name)
        first_nonempty_bin = np.flatnonzero(sum(histograms.values()))[0]
        axes.set_xlim(bin_edges[first_nonempty_bin] - 0.05, 1)
    return buffer.getvalue()


def plot_alignment_and_uniformity(points: Mapping[str, tuple[float, float]]) -> bytes:
    """Draw a scatter plot of alignment against uniformity.

    Args:
        points: (uniformity, alignment), by model name.
    """
    max_alignment = max(alignment for _, alignment in points.values())
    buffer = io.BytesIO()
    with _render_axes(buffer, "uniformity (lower is better)", "alignment (lower is better)") as axes:
        for (name, point), color in zip(points.items(), SERIES_COLORS, strict=False):
            axes.scatter(*point, s=90, color=color, label=name, clip_on=False)
        axes.set(xlim=(-4.2, 0), ylim=(0, max(0.7, 1.2 * max_alignment)))
    return buffer.getvalue()


def plot_singular_spectra(spectra: Mapping[str, np.ndarray]) -> bytes:
    """Plot singular values against their rank, on a logarithmic x axis.

    Args:
        spectra: Singular values in descending order and divided by the largest, by model name.
    """
    buffer = io.BytesIO()
    with _render_axes(buffer, "direction", "singular value over the largest") as axes:
        for (name, singular_values), color in zip(spectra.items(), SERIES_COLORS, strict=False):
            axes.plot(np.arange(1, len(singular_values) + 1), singular_values, color=color, label=name)
        axes.set(xscale="log", ylim=(0, 1.02))
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.xaxis.set_minor_formatter("")
    return buffer.getvalue()


def plot_topic_map(points: np.ndarray, topic_indices: np.ndarray) -> bytes:
    """Draw a scatter plot of texts, colored by topic.

    Args:
        points: Coordinates of shape [text_count, 2].
        topic_indices: The topic of each text. A topic that has an entry in TOPIC_COLORS is labeled with its index
            plus 1, and the others are gray.
    """
    buffer = io.BytesIO()
    with _render_axes(buffer, "", "", height_inches=4.4) as axes:
        axes.scatter(points[:, 0], points[:, 1], s=7, linewidths=0, color="#d0d4da")
        for topic_index, color in enumerate(TOPIC_COLORS):
            topic_points = points[topic_indices == topic_index]
            if not len(topic_points):
                continue
            axes.scatter(topic_points[:, 0], topic_points[:, 1], s=7, linewidths=0, color=color)
            distances_to_median = np.abs(topic_points - np.median(topic_points, 0)).sum(1)
            x, y = topic_points[distances_to_median.argmin()]
            label = str(topic_index + 1)
            label_box = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "linewidth": 1.5, "edgecolor": color}
            axes.text(x, y, label, color="black", size=8, weight="bold", ha="center", va="center", bbox=label_box)
        axes.set_axis_off()
    return buffer.getvalue()


def plot_error_bars(labels: Sequence[str], series: Mapping[str, Sequence[tuple[Any, Any]]], x_label: str) -> bytes:
    """Draw horizontal error bars, with one row for each label.

    Args:
        labels: The row labels, from top to bottom.
        series: A (mean, standard deviation) for each label, by legend entry. None is drawn as a missing value.
        x_label: The label of the x axis.
    """
    buffer = io.BytesIO()
    with _render_axes(buffer, x_label, "", height_inches=1.4 + 0.4 * len(labels)) as axes:
        for (name, points), color in zip(series.items(), SERIES_COLORS, strict=False):
            means, deviations = np.array(points, dtype=float).T
            axes.errorbar(means, range(len(labels)), xerr=deviations, fmt="o", capsize=4, color=color, label=name)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.5, -0.5)
    return buffer.getvalue()


def _plot_training_curve(
    points: Sequence[tuple[int, float | None]], y_label: str, best_step: int, base_score: float | None = None
) -> bytes:
    buffer = io.BytesIO()
    with _render_axes(buffer, "step", y_label) as axes:
        axes.plot(*np.array(points, dtype=float).T, color=SERIES_COLORS[0], marker="o", markersize=4)
        axes.axvline(best_step, color=SERIES_COLORS[1], linestyle="--", label=f"chosen step, {best_step}")
        if base_score is not None:
            axes.axhline(base_score, color=SERIES_COLORS[2], linestyle=":", label="the base model")
        axes.set_xlim(left=0)
        axes.locator_params("x", integer=True)
    return buffer.getvalue()


@contextmanager
def _render_axes(buffer: io.BytesIO, x_label: str, y_label: str, height_inches: float = 3.3) -> Iterator[Axes]:
    """Yield new axes. On exit, add a legend if any artist has a label, and write the figure to `buffer` as PNG."""
    with rc_context(_RC_PARAMS):
        figure = Figure(figsize=(5.6, height_inches), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        yield axes
        legend_handles, _ = axes.get_legend_handles_labels()
        if legend_handles:
            axes.legend()
        figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
