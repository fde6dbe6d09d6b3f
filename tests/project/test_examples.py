import runpy

import pytest
from datasets import Dataset
from factories import DEV_PATH, REPOSITORY_ROOT, SENTENCES, build_toy_model
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments

from simcse_st import SimCSETrainer, STSBEvaluator


@pytest.mark.parametrize("loop", ["trainer", "fit"])
def test_own_script_exports_best_weights(encoder_paths, tmp_path, monkeypatch, loop):
    """On CUDA, the example trains in fp16."""
    monkeypatch.chdir(tmp_path)
    run_example = runpy.run_path(REPOSITORY_ROOT / "examples/own_script.py")["main"]
    keep_best = run_example(encoder_paths["bert"], "out", loop)
    scores = [score for _, score in keep_best.curve]
    exported_model = SentenceTransformer("out")
    assert len(set(scores)) > 1
    assert [type(module).__name__ for module in exported_model] == ["Transformer", "Pooling"]
    assert STSBEvaluator.load(DEV_PATH)(exported_model)["spearman"] == pytest.approx(max(scores), abs=1e-3)


def test_trainer_accepts_missing_negatives_with_default_loss(encoder_paths, tmp_path):
    dataset = Dataset.from_dict({"a": SENTENCES[:8], "b": SENTENCES[8:16], "c": [None, SENTENCES[16]] * 4})
    args = SentenceTransformerTrainingArguments(str(tmp_path), max_steps=2, save_strategy="no")
    trainer = SimCSETrainer(build_toy_model(encoder_paths["bert"]), args, dataset, dataset)
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < initial_loss
    assert trainer.code_path != "plain"


def test_two_towers_example_outperforms_every_ablation():
    results = runpy.run_path(REPOSITORY_ROOT / "examples/two_towers.py")["main"]()
    trained_accuracy = min(results.pop("trained"))
    assert trained_accuracy > 0.6
    assert all(max(scores) < 0.7 * trained_accuracy for scores in results.values())
    assert max(results["no training"] + results["towers from different seeds"]) < 0.05
