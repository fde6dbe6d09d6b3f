"""The report's table and map of topics."""

import re
from collections import Counter

import numpy as np
from factories import SENTENCES
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from simcse_st import cluster, report
from simcse_st.reporting import page, plots


def test_report_lists_the_topics_of_cluster_for_all_texts(encoder_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_SAMPLE_SIZE", 30)
    monkeypatch.setattr(plots, "TOPIC_COLORS", plots.TOPIC_COLORS[:1])
    source = tmp_path / "texts.txt"
    source.write_text("\n".join(SENTENCES[:60]))
    html = report(encoder_paths["bert"], source, tmp_path / "report.html").read_text()
    sizes = Counter(row["cluster"] for row in cluster(encoder_paths["bert"], source))
    assert re.findall(r'(\d+)</th><td class="number">(\d+)</td>', html) == [
        (str(number), str(size)) for number, size in sorted(sizes.items())
    ]
    assert "Each of the 60 distinct texts" in html
    assert "a random sample of 30 texts" in html
    assert html.count('<span class="swatch"') == 1 < len(sizes)


def test_plot_topic_map_labels_are_black_on_white(monkeypatch):
    labels = []
    original_text_method = Axes.text
    monkeypatch.setattr(Axes, "text", lambda *args, **kwargs: labels.append(original_text_method(*args, **kwargs)))
    plots.plot_topic_map(np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 3)
    assert [label.get_text() for label in labels] == ["1", "2", "3"]
    assert {to_rgba(label.get_color()) for label in labels} == {to_rgba("black")}
    assert {label.get_bbox_patch().get_facecolor() for label in labels} == {to_rgba("white")}
