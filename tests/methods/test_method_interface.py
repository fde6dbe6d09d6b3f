"""A method that is one file and one registry entry works with the unchanged pipeline, record, card and sweeps."""

import pytest
import torch
from example_method import TargetNormRecipe
from factories import load_run_weights
from huggingface_hub import ModelCard
from interruptions import raise_on_call

from simcse_st import SimCSETrainer, load_run, publish, sweep, train
from simcse_st.cli.main import main
from simcse_st.recipes import RECIPES, RecipeEntry


@pytest.fixture(autouse=True)
def registered_recipe(monkeypatch):
    entry = RecipeEntry(TargetNormRecipe, "example_method:TargetNormMethod", {"learning_rate": 0.01})
    monkeypatch.setitem(RECIPES, "norm", entry)


@pytest.fixture
def train_kwargs(fast_train_kwargs):
    field_names = ("train", "base_model", "max_steps", "eval_steps", "batch_size", "device")
    return {name: fast_train_kwargs[name] for name in field_names}


def test_custom_method_trains_and_resumes(train_kwargs, tmp_path, monkeypatch, capsys):
    reference_directory = tmp_path / "uninterrupted"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in train_kwargs.items()]
    assert main(["train", "norm", *flags, "--target-norm", "2", "--out", str(reference_directory)]) == 0
    run = load_run(reference_directory)
    assert run.dev.trained.norm_score > run.dev.start.norm_score
    assert run.dev_spearman is None
    assert run.is_finalized is True
    summary = capsys.readouterr().out
    assert summary.startswith("Better than the base model: the difference in Norm score on 20 embeddings")

    resumed_directory = tmp_path / "resumed"
    settings = train_kwargs | {"target_norm": 2, "save_seconds": 0, "resume": True, "out": resumed_directory}
    raise_on_call(monkeypatch, SimCSETrainer, "training_step", 4)
    with pytest.raises(KeyboardInterrupt):
        train("norm", **settings)
    assert train("norm", **settings).run.dev_curve == run.dev_curve
    assert torch.equal(load_run_weights(resumed_directory), load_run_weights(reference_directory))


def test_custom_method_sweeps_and_publishes(train_kwargs, hub, tmp_path):
    cells = sweep("norm", vary={"learning_rate": [1e-4, 1e-2]}, seeds=[1], out=tmp_path, **train_kwargs)
    assert [cell.label for cell in cells] == ["learning_rate=0.01", "learning_rate=0.0001"]
    publish(tmp_path / "learning_rate=0.01/seed-1", "me/model")
    card = ModelCard(hub.repos["me/model"].files["README.md"].decode())
    assert [result.metric_type for result in card.data.eval_results] == ["norm_score"]
    assert "Fixed-norm embeddings, trained with" in card.text
    assert "| Target norm | 1.0 |" in card.text
    assert "Spearman" not in card.text
