"""The HTML report on scored pairs, labeled texts and unlabeled texts."""

import html
import os
import re
import shutil
import subprocess

import pytest
from factories import DEV_PATH, SENTENCES, build_labeled_rows, build_toy_model, write_jsonl

from simcse_st import evaluate, report

SCRIPT_TAG = "<script>document.title='run'</script>"
BROWSER_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-sync",
    "--disable-component-update",
    "--allow-file-access-from-files",
    "--dump-dom",
]
# A parent page inspects the report, since the report's Content-Security-Policy allows no script.
INSPECTOR_HTML = """<iframe src="report.html" width="1100" height="900" onload="const page = this.contentDocument;
document.body.textContent = JSON.stringify([page.scripts.length, page.documentElement.scrollWidth <= 1100,
[...page.images].filter(image => image.naturalWidth > 300).length]) + page.body.innerText"></iframe>"""


@pytest.fixture(scope="module")
def report_path(get_run, encoder_paths, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    rows = [
        {"sentence1": f"{SCRIPT_TAG} {index}", "sentence2": SENTENCES[index], "score": index % 6} for index in range(12)
    ]
    data_path = write_jsonl(directory / "pairs.jsonl", rows)
    return report(get_run("unsup").folder, data_path, directory / "report.html", before=encoder_paths["bert"])


def test_report_is_self_contained_and_escapes_texts(report_path):
    page = report_path.read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 6
    assert "href=" not in page
    assert "<script" not in page
    assert SCRIPT_TAG in html.unescape(page)
    assert str(report_path.parent) not in page


@pytest.mark.skipif(not BROWSER_PATH, reason="requires Chromium")
def test_report_renders_in_browser(report_path, tmp_path):
    inspector_path = report_path.with_name("inspector.html")
    inspector_path.write_text(INSPECTOR_HTML)
    command = [BROWSER_PATH, *BROWSER_FLAGS, f"--user-data-dir={tmp_path}"]
    if os.getuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root otherwise
    process = subprocess.run([*command, inspector_path.as_uri()], capture_output=True, text=True, timeout=120)
    rendered_text = html.unescape(process.stdout)
    assert "[0,true,6]" in rendered_text
    assert SCRIPT_TAG in rendered_text
    assert "Worst misses" in rendered_text


def test_report_flags_collapsed_embeddings(encoder_paths, tmp_path):
    model = build_toy_model(encoder_paths["bert"], "mean")
    model[0].model.encoder.layer[-1].output.LayerNorm.bias.data.fill_(10)
    page = report(model, DEV_PATH, tmp_path / "report.html").read_text()
    assert "<b>collapsed</b>" in page
    assert "<b>Worse than character TF-IDF</b>" in page


def test_report_with_labels_shows_difference_and_classes(encoder_paths, tmp_path):
    rows = [row | {"label": row["label"].replace("red", SCRIPT_TAG)} for row in build_labeled_rows()]
    data_path = write_jsonl(tmp_path / "labels.jsonl", rows)
    base_model = encoder_paths["bert"]
    model = encoder_paths["learner"]
    page = report(model, data_path, tmp_path / "report.html", before=base_model).read_text()
    metrics = evaluate(base_model, model, data=data_path)[model]["labels"]
    assert f"{metrics['difference']:+.2f}, with a 95% interval of {metrics['difference_interval'][0]:+.2f}" in page
    for section_id in ("gained", "lost", "confusions"):
        assert f'id="{section_id}"' in page
    assert 'id="map"' not in page
    assert "<script" not in page
    assert SCRIPT_TAG in html.unescape(page)


def test_report_without_labels_shows_topics_and_no_verdict(encoder_paths, tmp_path):
    texts = []
    for word, topic_size in {"train": 40, "water": 20}.items():
        texts += [f"{word} {word} {word} {word} the {index}" for index in range(topic_size)]
    data_path = tmp_path / "texts.txt"
    data_path.write_text("\n".join(texts))
    output_path = report(encoder_paths["learner"], data_path, tmp_path / "report.html", before=encoder_paths["bert"])
    page = output_path.read_text()
    assert re.findall(r'<td class="number">(\d+)</td><td>(\w+)', page) == [("40", "train"), ("20", "water")]
    assert 'id="map"' in page
    assert "nearest under the base model" in page
    assert "Better than" not in page


def test_report_on_sentences_states_that_it_cannot_compare_models(encoder_paths, tmp_path):
    data_path = tmp_path / "texts.txt"
    data_path.write_text("\n".join(SENTENCES[:20]))
    page = report(encoder_paths["bert"], sentences=data_path, out=tmp_path / "report.html").read_text()
    assert "cannot tell whether the model is better" in page
