"""End-to-end runs on toy encoders."""

import json

import numpy as np
import pytest
import torch
from factories import ARCHITECTURES, DEV_PATH, SENTENCES, build_toy_model, load_run_weights, run_python, write_jsonl
from safetensors.torch import load_file
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import simcse_st
from simcse_st import KeepBest, SimCSEError, STSBEvaluator, export, train
from simcse_st.models.loading import load_encoder
from simcse_st.recipes import make_recipe

TEXT_RECIPES = ["unsup", "sup", "robust", "sup-robust", "prompt", "distil", "sbert"]
EDGE_CASE_TEXTS = ["", "Yes.", "A [MASK] or a <mask> here.", "word " * 400, *SENTENCES[:3]]

ENCODE_WITHOUT_PACKAGE_SCRIPT = """
import json, sys
sys.modules["simcse_st"] = None
from sentence_transformers import SentenceTransformer
model_paths, texts = json.load(sys.stdin)
print(json.dumps([SentenceTransformer(path, device="cpu").encode(texts).tolist() for path in model_paths]))
"""


def test_exports_reproduce_the_recorded_scores_without_this_package(get_run, toy_data_directory):
    pairs = STSBEvaluator.load(toy_data_directory / "test.tsv").pairs
    results = [get_run(recipe) for recipe in TEXT_RECIPES]
    request = [[result.model_path for result in results], pairs.sentences1 + pairs.sentences2]
    response = run_python("-c", ENCODE_WITHOUT_PACKAGE_SCRIPT, input=json.dumps(request))
    for result, embeddings in zip(results, json.loads(response), strict=True):
        cosines = torch.cosine_similarity(*torch.tensor(embeddings, dtype=torch.float64).chunk(2))
        expected_spearman = 100 * spearmanr(cosines, pairs.gold_scores).statistic
        assert result.run.test_spearman == pytest.approx(expected_spearman, abs=0.02)
        assert result.run.code_path == "packed"
        assert result.run.max_seq_length == 128
        assert sorted(path.name for path in result.folder.glob("[!.]*")) == ["model", "run.json", "training_texts.npz"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("pooling_mode", ["cls_mlp", "cls_mlp_keep", "mean", "max", "first_last", "mask"])
def test_export_reproduces_the_embeddings_of_the_model(encoder_paths, tmp_path, architecture, pooling_mode):
    model = build_toy_model(encoder_paths[architecture], pooling_mode)
    expected = model.encode(EDGE_CASE_TEXTS)
    exported_model = SentenceTransformer(str(export(model, tmp_path)), device="cpu")
    np.testing.assert_allclose(exported_model.encode(EDGE_CASE_TEXTS), expected, atol=1e-5)


def test_pooling_matches_the_hidden_states_of_the_encoder(encoder_paths):
    encoder = load_encoder(encoder_paths["bert"]).eval()

    def compute_hidden_states(text):
        with torch.no_grad():
            inputs = encoder.tokenizer(text, return_tensors="pt")
            return [layer[0] for layer in encoder.model(**inputs, output_hidden_states=True).hidden_states]

    text = SENTENCES[0]
    hidden_states = compute_hidden_states(text)
    expected_by_mode = {
        "cls_mlp": hidden_states[-1][0],
        "first_last": (hidden_states[1] + hidden_states[-1]).mean(0) / 2,
        "mask": compute_hidden_states(f'this sentence of " {text} " means [MASK] .')[-1][-3],
    }
    for pooling_mode, expected in expected_by_mode.items():
        embeddings = build_toy_model(encoder_paths["bert"], pooling_mode).encode([text, "word " * 50])
        np.testing.assert_allclose(embeddings[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "recipe"), list(zip(ARCHITECTURES[1:], ["prompt", "robust", "prompt"], strict=True))
)
def test_train_uses_the_packed_path_for_each_architecture(
    fast_train_kwargs, encoder_paths, tmp_path, architecture, recipe
):
    overrides = {"base_model": encoder_paths[architecture], "precision": "auto", "eval_steps": 6}
    run = train(recipe, **fast_train_kwargs | overrides, out=tmp_path).run
    assert run.code_path == "packed"
    assert run.steps == 6


def test_train_exports_the_best_checkpoint(fast_train_kwargs, tmp_path, monkeypatch):
    evaluated_weights = []
    scores = iter([50.0, 70.0, float("nan"), 60.0])

    def return_next_score(self, model, precision):
        evaluated_weights.append(model[0].model.embeddings.word_embeddings.weight.detach().clone())
        return next(scores)

    monkeypatch.setattr(STSBEvaluator, "compute_primary_metric", return_next_score)
    run = train(**fast_train_kwargs | {"max_steps": 7}, out=tmp_path).run
    exported_weights = load_file(tmp_path / "model/model.safetensors")["embeddings.word_embeddings.weight"]
    assert run.best_step == 4
    assert run.dev_curve == [(2, 50), (4, 70), (6, None), (7, 60)]
    assert torch.equal(exported_weights, evaluated_weights[1])
    assert not torch.equal(exported_weights, evaluated_weights[3])


def test_keep_best_restore_requires_a_finite_score(encoder_paths):
    best_tracker = KeepBest(STSBEvaluator.load(DEV_PATH))
    model = build_toy_model(encoder_paths["bert"])
    with pytest.raises(SimCSEError, match="nothing was evaluated"):
        best_tracker.restore(model)
    model[0].model.embeddings.LayerNorm.bias.data.fill_(torch.nan)
    best_tracker(model, steps=1)
    assert best_tracker.curve == [(1, None)]
    with pytest.raises(SimCSEError, match="no score was finite"):
        best_tracker.restore(model)


def test_train_weights_are_determined_by_the_seed(get_run, fast_train_kwargs, tmp_path):
    reference_weights = load_run_weights(get_run("robust").folder)
    train("robust", **fast_train_kwargs, out=tmp_path / "same-seed")
    train("robust", **fast_train_kwargs, seed=1, out=tmp_path / "other-seed")
    assert torch.equal(load_run_weights(tmp_path / "same-seed"), reference_weights)
    assert not torch.equal(load_run_weights(tmp_path / "other-seed"), reference_weights)


def test_train_stops_on_a_persistently_non_finite_loss(fast_train_kwargs, tmp_path):
    with pytest.raises(SimCSEError, match="not been finite"):
        train(**fast_train_kwargs | {"max_steps": 200}, temperature=1e-45, out=tmp_path)
    assert not (tmp_path / "run.json").exists()


def test_train_accepts_a_small_corpus_without_evaluation_data(encoder_paths, tmp_path):
    corpus_path = tmp_path / "corpus.txt"
    corpus_path.write_text("\n".join(SENTENCES[:20]))
    run = train("robust", train=corpus_path, dev="none", base_model=encoder_paths["bert"], out=tmp_path / "run").run
    assert run.steps == run.best_step == 10
    assert run.settings["batch_size"] == 20
    assert run.dev is None
    assert run.test is None


def test_train_preserves_tensorboard_logs(fast_train_kwargs, tmp_path):
    with pytest.raises(SimCSEError, match="--report-to nowhere"):
        train(**fast_train_kwargs, report_to="nowhere", out=tmp_path)
    train(**fast_train_kwargs, report_to="tensorboard", out=tmp_path)
    assert b"dev_spearman" in next(tmp_path.glob("logs/events.*")).read_bytes()


def test_distil_accepts_models_and_runs_as_teachers(fast_train_kwargs, encoder_paths, get_run, tmp_path):
    teachers = [encoder_paths["roberta"], get_run("prompt").folder]
    run = train("distil", **fast_train_kwargs, teachers=teachers, out=tmp_path).run
    assert run.teachers == ["toy-roberta", "prompt"]
    assert len(get_run("distil").run.teachers) == 2


def test_mask_pooling_requires_a_mask_token(encoder_paths):
    model = build_toy_model(encoder_paths["bert"])
    model.tokenizer.mask_token = None
    with pytest.raises(SimCSEError, match="no mask token"):
        simcse_st.SimCSEPooling(32, "mask").on_model_ready(model)


def test_sbert_exports_no_classifier(get_run):
    model = SentenceTransformer(get_run("sbert").model_path)
    assert [type(module).__name__ for module in model] == ["Transformer", "Pooling"]


def test_clip_learns_images_and_exports_both_towers(get_run, toy_data_directory):
    result = get_run("clip")
    assert result.run.test.trained.top1 > 90 > result.run.test.start.top1
    assert result.run.learned_temperature != pytest.approx(0.07)
    assert result.run.train_rows == 60
    image_paths = [toy_data_directory / "images/0.png", toy_data_directory / "images/2.png"]
    predictions = simcse_st.classify(result.folder, image_paths, ["blue", "green", "red"], template="a {} square")
    assert [prediction["label"] for prediction in predictions] == ["red", "blue"]


@pytest.mark.parametrize("modality", ["vector", "text"])
def test_clip_learns_vector_and_text_pairs(fast_train_kwargs, tmp_path, modality):
    if modality == "vector":
        features = np.random.default_rng(0).normal(size=(150, 6))
        rows = [{"left": vector.tolist(), "right": vector[::-1][:5].tolist()} for vector in features]
    else:
        rows = [{"left": text, "right": " ".join(text.split()[:6])} for text in SENTENCES[:150]]
    pairs_path = write_jsonl(tmp_path / "pairs.jsonl", rows)
    overrides = {
        "train": pairs_path,
        "dev": "auto",
        "test": "auto",
        "max_steps": 60,
        "eval_steps": 60,
        "batch_size": 32,
    }
    run = train("clip", **fast_train_kwargs | overrides, dimension=32, dropout=0, out=tmp_path / "run").run
    _, first_loss = run.loss_curve[0]
    _, last_loss = run.loss_curve[-1]
    assert run.towers == [modality, modality]
    assert last_loss < first_loss / 2
    assert simcse_st.evaluate(tmp_path / "run", pairs=pairs_path)["pairs"]["top1"] > 20


@pytest.mark.parametrize(
    ("recipe", "settings", "expected_message"),
    [
        ("nope", {}, "unknown recipe"),
        ("unsup", {"batch_size": 1}, "--batch-size 1"),
        ("unsup", {"learning_rate": "nan"}, "--learning-rate"),
        ("unsup", {"teachers": ["a"]}, "no setting 'teachers'"),
        ("clip", {}, "requires --train"),
    ],
)
def test_make_recipe_rejects_invalid_settings(recipe, settings, expected_message):
    with pytest.raises(SimCSEError, match=expected_message):
        make_recipe(recipe, **settings)


def test_encode_requires_permission_for_pickled_weights_and_custom_code(encoder_paths, tmp_path):
    model = build_toy_model(encoder_paths["bert"], "mean")
    pickled_directory = export(model, tmp_path / "pickled")
    torch.save(load_file(pickled_directory / "model.safetensors"), pickled_directory / "pytorch_model.bin")
    (pickled_directory / "model.safetensors").unlink()
    with pytest.raises(SimCSEError, match="--allow-pickle"):
        simcse_st.encode(pickled_directory, ["a"])
    assert simcse_st.encode(pickled_directory, ["a"], trust_remote_code=True).shape == (1, 32)

    custom_code_directory = export(model, tmp_path / "custom-code")
    modules_path = custom_code_directory / "modules.json"
    modules_path.write_text(modules_path.read_text().replace("sentence_transformers.models.Pooling", "custom.Pooling"))
    with pytest.raises(SimCSEError, match="--trust-remote-code"):
        simcse_st.encode(custom_code_directory, ["a"])
