"""The CSV table and the plot that summarize a sweep."""

import csv
import shutil

import pytest

from simcse_st import SimCSEError, SimCSETrainer, sweep
from simcse_st.cli.main import main


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_sweep_records_failures_and_skips_finished_runs(fast_train_kwargs, tmp_path, monkeypatch):
    grid = {"vary": {"temperature": ["0.05", "1e-45", "1"]}, "seeds": [1, 2], "out": tmp_path}
    sweep_kwargs = fast_train_kwargs | grid | {"max_steps": 2, "test": "none"}
    cells = sweep("unsup", **sweep_kwargs)
    assert [len(cell.runs) for cell in cells] == [2, 2, 0]
    assert cells[0].compute_score_statistics("dev") > cells[1].compute_score_statistics("dev")
    first_score, second_score = (run.dev_spearman for run in cells[0].runs.values())
    assert first_score != second_score
    rows = read_csv_rows(tmp_path / "sweep.csv")
    assert float(rows[0]["dev_mean"]) == pytest.approx((first_score + second_score) / 2)
    assert float(rows[0]["dev_sd"]) == pytest.approx(abs(first_score - second_score) / 2**0.5)
    assert "finite" in rows[2]["failures"]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")

    with pytest.raises(SimCSEError, match="over other fields"):
        sweep(vary={"dropout": [0]}, out=tmp_path)
    monkeypatch.setattr(SimCSETrainer, "train", None)
    resumed_cells = sweep("unsup", **sweep_kwargs)
    assert [cell.runs for cell in resumed_cells] == [cell.runs for cell in cells]


def test_sweep_escapes_spreadsheet_formula_in_csv(fast_train_kwargs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(fast_train_kwargs["train"], "=SUM(1)$^$.txt")
    settings = fast_train_kwargs | {"max_steps": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if name != "train"]
    assert main(["sweep", "--vary", "train==SUM(1)$^$.txt", "--seeds", "1", "--out", "grid", *flags]) == 0
    assert read_csv_rows(tmp_path / "grid/sweep.csv")[0]["train"] == "'=SUM(1)$^$.txt"


@pytest.mark.parametrize(
    ("vary", "message"),
    [({"dropout": [0.1, 2]}, "dropout"), ({"nothing": [1]}, "nothing"), ({"dev": ["a", "b"]}, "does not accept --dev")],
)
def test_sweep_rejects_invalid_grid_before_any_run(tmp_path, monkeypatch, vary, message):
    # pytest.fail raises a BaseException, which the sweep does not record as a failed run.
    monkeypatch.setattr("simcse_st.pipeline.sweeps.run_recipe", lambda recipe: pytest.fail("a run started"))
    with pytest.raises(SimCSEError, match=message):
        sweep(vary=vary, out=tmp_path / "grid")
    assert not (tmp_path / "grid").exists()
