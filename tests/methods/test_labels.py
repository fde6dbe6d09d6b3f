"""Labeled texts as training, validation and test data, and as a recorded evaluation."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from factories import DEV_PATH, build_labeled_rows, build_toy_model

from simcse_st import SimCSEError, evaluate, load_run, publish, report, train
from simcse_st.cli.main import main
from simcse_st.losses.class_contrastive import ClassLoss
from simcse_st.runs import Difference


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    pd.DataFrame(build_labeled_rows(seed=0)).to_csv(directory / "labels.csv", index=False)
    pd.DataFrame(build_labeled_rows(seed=1)).to_csv(directory / "unseen.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def train_kwargs(fast_train_kwargs, data_directory, encoder_paths):
    return fast_train_kwargs | {
        "base_model": encoder_paths["learner"],
        "train": data_directory / "labels.csv",
        "dev": "auto",
        "test": "auto",
        "max_steps": 40,
        "eval_steps": 20,
        "batch_size": 32,
        "learning_rate": 1e-2,
    }


@pytest.fixture(scope="module")
def supervised_result(train_kwargs, data_directory):
    # A later evaluation searches for the base model beside the run directory.
    shutil.copytree(train_kwargs["base_model"], data_directory / "toy-learner")
    return train("sup", **train_kwargs, out=data_directory / "run")


def test_sup_reports_the_held_out_test_set_and_not_the_validation_set(supervised_result):
    run = supervised_result.run
    assert run.dev.data.split == "held out for dev"
    assert run.test.data.split == "held out for test"
    assert run.test.sentences_in_training == run.dev.sentences_in_training == 0
    assert run.test.difference.verdict == "better"
    assert run.test.difference.value == pytest.approx(run.test.trained.map - run.test.start.map)
    assert run.verdicts[0].startswith("Better than the base model")
    card = (supervised_result.folder / "model/README.md").read_text()
    assert "| test |" in card
    assert "| dev |" not in card
    assert "Better than the base model" in card


def test_sbert_learns_from_labels_and_gives_no_verdict_without_a_test_set(train_kwargs, data_directory, tmp_path):
    run = train("sbert", **train_kwargs | {"dev": data_directory / "unseen.csv"}, out=tmp_path).run
    assert run.dev.difference.verdict == "better"
    assert run.test is None
    assert not run.verdicts


def test_class_loss_excludes_same_class_negatives(encoder_paths):
    logits = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    class_ids = torch.tensor([0, 1, 0, 2])
    candidates_by_row = [[0, 1, 3], [0, 1, 2, 3], [1, 2, 3], [0, 1, 2, 3]]
    row_losses = [logits[row, columns].logsumexp(0) - logits[row, row] for row, columns in enumerate(candidates_by_row)]
    loss = ClassLoss(build_toy_model(encoder_paths["bert"]))
    actual = loss.compute_loss_from_logits(logits, torch.zeros(4, 4, dtype=torch.bool), class_ids)
    assert actual.item() == pytest.approx(np.mean(row_losses))


def test_evaluate_scores_only_the_held_out_rows_of_the_training_file(supervised_result, data_directory):
    scores = evaluate(supervised_result.folder, data=data_directory / "labels.csv")["labels"]
    recorded_score = supervised_result.run.test.trained
    assert scores["texts"] == pytest.approx(recorded_score.count, abs=2)  # The file has 200 rows.
    assert scores["map"] == pytest.approx(recorded_score.map, abs=2)


def test_training_file_without_held_out_rows_is_not_scored(train_kwargs, data_directory, tmp_path):
    labels_path = data_directory / "labels.csv"
    overrides = {"dev": "none", "max_steps": 20, "batch_size": 64, "learning_rate": 1e-3}
    run_directory = train("sup", **train_kwargs | overrides, out=tmp_path).folder
    with pytest.raises(SimCSEError, match="were training or validation data"):
        evaluate(run_directory, data=labels_path)
    page = report(run_directory, labels_path, tmp_path / "report.html").read_text()
    assert "cannot score it" in page
    assert 'id="scores"' not in page


def test_record_adds_each_evaluation_once_to_the_record_and_the_card(supervised_result, data_directory):
    run_directory = shutil.copytree(supervised_result.folder, data_directory / "copy")
    unseen_path = data_directory / "unseen.csv"
    for _ in range(2):
        assert main(["evaluate", str(run_directory), "--data", str(unseen_path), str(DEV_PATH), "--record"]) == 0
    run = load_run(run_directory)
    recorded_metrics = [(split.data.name, split.trained.metric.name) for split in run.evaluations]
    assert recorded_metrics == [("unseen.csv", "map"), ("dev.tsv", "spearman")]
    assert len(run.verdicts) == 3

    base_model_path = data_directory / "toy-learner"
    base_scores = evaluate(base_model_path, run_directory, data=unseen_path)[str(base_model_path)]["unseen"]
    recorded_base_map = run.evaluations[0].start.map
    assert recorded_base_map == pytest.approx(base_scores["map"], abs=0.01)
    expected_row = f"| later | unseen.csv | {base_scores['texts']} | the base model | {recorded_base_map:.2f} |"
    assert expected_row in (run_directory / "model/README.md").read_text()
    assert expected_row in publish(run_directory, "me/model", dry_run=True).card


def test_record_rejects_the_validation_set(get_run, toy_data_directory):
    with pytest.raises(SimCSEError, match="is training or validation data of this model"):
        evaluate(get_run("unsup").folder, data=toy_data_directory / "dev.tsv", record=True)


@pytest.mark.parametrize(
    ("interval", "expected_prefix"),
    [((1, 3), "Better than"), ((-3, -1), "Worse than"), ((-1, 3), "Too close to tell from")],
)
def test_verdict_follows_the_confidence_interval(interval, expected_prefix):
    verdict = Difference(value=2, interval=interval, p_value=0).format_verdict("MAP")
    assert verdict.startswith(f"{expected_prefix} the base model")
