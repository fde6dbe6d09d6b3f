"""Every stage of `make gpu-check`, at toy size."""

import importlib
import re
from dataclasses import replace

import pytest
import torch
from factories import REPOSITORY_ROOT

import simcse_st


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "benchmarks")
    module = importlib.import_module("gpu_check")
    for benchmark in (module, module.step, module.encoding):  # silencing would persist into later tests
        monkeypatch.setattr(benchmark, "silence_library_logs", lambda: None)
    return module


@pytest.fixture
def toy_options(gpu_check, encoder_paths, toy_data_directory, tmp_path):
    (tmp_path / "test_one.py").write_text("def test_one():\n    assert 1 + 1 == 2\n")  # the real tests need a GPU
    file_names = {"snli": "nli.jsonl", "wiki": "mine.txt", "dev": "dev.tsv", "test": "test.tsv"}
    paths = {role: str(toy_data_directory / name) for role, name in file_names.items()}
    return gpu_check.GpuCheckOptions(
        (), tmp_path / "out", encoder_paths["bert"], **paths, tests=[tmp_path / "test_one.py"], toy=True
    )


def test_main_writes_result_of_every_stage(gpu_check, toy_options, monkeypatch):
    runs = []
    original_train = simcse_st.train

    def record_run(recipe, **settings):
        result = original_train(recipe, **settings)
        runs.append(result.run)
        return result

    monkeypatch.setattr(simcse_st, "train", record_run)
    with torch.compiler.set_stance("force_eager"):  # compiling takes a minute
        gpu_check.main(toy_options)
    report = (toy_options.out / "report.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (\S+): passed", report, re.M) == list(gpu_check.STAGES)
    for expected_text in (
        "1 passed",
        "stock Trainer",
        "compiled loop",
        "sentences per second",
        "Self CPU",
        "| minilm | passages | cached |",
        "startup checks",
    ):
        assert expected_text in report
    for stage, run in zip(gpu_check.REFERENCE_SCORES, runs[1:], strict=True):
        section = (toy_options.out / f"{stage}.md").read_text(encoding="utf-8")
        scores = re.search(r"\| this run +\| (\S+) +\| (\S+) +\|", section).groups()
        assert run.recipe == stage.partition("-")[2]
        assert list(map(float, scores)) == pytest.approx([run.dev_spearman, run.test_spearman], abs=0.0051)


def test_main_reports_failed_stage_and_continues(gpu_check, toy_options):
    with pytest.raises(SystemExit, match=r"failed: wiki-robust$"):
        gpu_check.main(replace(toy_options, stages=("wiki-robust", "encoding"), wiki="missing.txt"))
    report = (toy_options.out / "report.md").read_text(encoding="utf-8")
    assert re.search(r"encoding: passed.*wiki-robust: FAILED.*missing.txt", report, re.S)


def test_main_exits_without_gpu(gpu_check, toy_options, monkeypatch):
    monkeypatch.setattr(gpu_check, "HAS_CUDA", False)
    with pytest.raises(SystemExit, match="finds no CUDA GPU"):
        gpu_check.main(replace(toy_options, toy=False))
