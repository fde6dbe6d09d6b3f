"""The `adapt`, `static` and two-tower runs, the export and the unfinished runs that release 0.4.1 stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from factories import serve_datasets
from sentence_transformers import SentenceTransformer

from simcse_st import encode, evaluate, export, load_run, publish, train
from simcse_st.models.probes import SHORT_PROBE_TEXTS

STORED_DIRECTORY = Path(__file__).parents[1] / "fixtures/stored/version-2"
UNFINISHED_RUNS = json.loads((STORED_DIRECTORY / "unfinished" / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored_working_directory(tmp_path, monkeypatch):
    """The stored settings hold relative paths, and resuming writes to the run directory."""
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))


@pytest.mark.parametrize("run_name", ["adapt-run", "static-run", "two-tower-run"])
def test_stored_run_loads_and_publishes(run_name):
    stored_record = json.loads(Path(run_name, "run.json").read_text())
    run = load_run(run_name)
    embeddings = encode(run_name, SHORT_PROBE_TEXTS, normalize=True, precision="fp32")
    first_text_row = 1 if run.towers else 0  # The probe of the vector tower comes first.
    expected = stored_record["probe_vectors"][first_text_row:][: len(SHORT_PROBE_TEXTS)]
    assert np.allclose(embeddings, expected, atol=1e-4)

    card = publish(run_name, "me/model", dry_run=True).card
    assert f"**{stored_record['recipe']}**" in card
    if stored_record["test"]:
        assert run.test.trained.values == stored_record["test"]["trained"]["values"]
        assert f"{run.test.trained.headline:.2f}" in card


def test_stored_run_is_scored_only_on_its_held_out_labels():
    run = load_run("adapt-run")
    assert evaluate("adapt-run", data="data/labels.csv")["labels"]["texts"] <= run.test.trained.count


def test_stored_export_loads_and_its_ledger_permits_replacement():
    embeddings = SentenceTransformer("export").encode(SHORT_PROBE_TEXTS, normalize_embeddings=True)
    assert np.allclose(embeddings, load_run("adapt-run").probe_vectors[: len(SHORT_PROBE_TEXTS)], atol=1e-4)

    export("static-run", "export")
    embeddings = SentenceTransformer("export").encode(SHORT_PROBE_TEXTS, normalize_embeddings=True)
    assert np.allclose(embeddings, load_run("static-run").probe_vectors[: len(SHORT_PROBE_TEXTS)], atol=1e-4)
    assert not list(Path("export").rglob("*.kept"))


@pytest.mark.parametrize("run_name", UNFINISHED_RUNS)
def test_stored_checkpoint_resumes_as_in_its_own_release(hub, caplog, monkeypatch, run_name):
    """Release 0.4.1 computed the expected values. Both resume without packed dropout, whose masks follow the layout."""
    monkeypatch.setattr("simcse_st.kernels.pytorch_ops.apply_dropout", lambda inputs, dropout_p: inputs)
    serve_datasets(hub)
    expected = UNFINISHED_RUNS[run_name]
    with caplog.at_level("INFO", "simcse_st"):
        run = train(expected["recipe"], **expected["settings"], resume=True, out=f"unfinished/{run_name}").run
    assert "Resuming from step 3" in caplog.text
    assert np.allclose(run.loss_curve[-1], expected["loss_curve"][-1], atol=1e-3)
    assert run.best_step == expected["best_step"]
    assert np.allclose(run.probe_vectors, expected["probe_vectors"], atol=1e-3)
