"""The recipes that specialize a sentence embedding model to one corpus: `adapt` and `static`."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from factories import SENTENCES, load_run_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_similarity
from tokenizers import Tokenizer, models
from topic_messages import TOPIC_COUNT, build_messages, compute_mean_average_precision

from simcse_st import SimCSEError, evaluate, publish, sweep, train
from simcse_st.evaluation.near_duplicates import SignatureSet
from simcse_st.losses.walks import ClassWalkLoss, WalkLoss
from simcse_st.methods import adapt
from simcse_st.methods.neighbors import CANDIDATE_COUNT, find_nearest_neighbors, propagate_labels
from simcse_st.modules.residual import ResidualHead
from simcse_st.modules.shifts import TokenShifts
from simcse_st.pipeline.run_directory import RunDirectory
from simcse_st.recipes import make_recipe


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("messages")
    corpus = build_messages(900)
    corpus[["text"]].to_csv(directory / "tickets.csv", index=False)
    corpus[: 5 * TOPIC_COUNT].to_csv(directory / "few.csv", index=False)
    pd.concat([corpus[:90], build_messages(90, seed=1)]).to_csv(directory / "many.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def train_kwargs(data_directory, encoder_paths):
    return {
        "train": data_directory / "tickets.csv",
        "base_model": encoder_paths["learner"],
        "hidden_units": 64,
        "batch_size": 64,
        "max_steps": 40,
        "learning_rate": 1e-2,
        "precision": "fp32",
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def run_configurations(train_kwargs, data_directory):
    """The recipe and settings of each shared run. The teacher of "static" is the run "adapt"."""
    return {
        "adapt": ("adapt", train_kwargs | {"query_prompt": "red: "}),
        "labels": ("adapt", train_kwargs | {"labels": data_directory / "few.csv"}),
        "static": ("static", train_kwargs | {"base_model": data_directory / "adapt", "max_steps": 100}),
    }


@pytest.fixture(scope="module")
def training_results(run_configurations, data_directory):
    return {
        run_name: train(recipe, **recipe_settings, out=data_directory / run_name)
        for run_name, (recipe, recipe_settings) in run_configurations.items()
    }


@given(st.integers(0, 1000), st.floats(0, 1))
@settings(max_examples=15)
def test_residual_head_and_its_stock_modules_match_the_formula(seed, strength):
    torch.manual_seed(seed)
    head = ResidualHead(6, 9, strength)
    embeddings = 3 * torch.randn(20, 6) + 1
    head.narrow.reset_parameters()
    head.fit_centering(torch.nn.functional.normalize(embeddings))
    hidden_weight, hidden_bias, output_weight, output_bias = (value.detach().numpy() for value in head.parameters())

    normalized = embeddings.numpy() / np.linalg.norm(embeddings, axis=1, keepdims=True)
    centered = normalized - normalized.mean(0)
    centered /= np.linalg.norm(centered, axis=1).mean()
    hidden_states = np.maximum(8 * centered @ hidden_weight.T + hidden_bias, 0)
    expected = centered + strength * (hidden_states @ output_weight.T + output_bias) / 8
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for module in (head, torch.nn.Sequential(*head.to_stock_modules())):
        actual = module({"sentence_embedding": embeddings})["sentence_embedding"]
        assert np.allclose(actual.detach(), expected, atol=1e-5)


def test_token_shifts_fold_into_an_equivalent_embedding_table():
    vocabulary = {str(token_id): token_id for token_id in range(7)}
    table = StaticEmbedding(Tokenizer(models.WordLevel(vocabulary)), embedding_dim=4)
    shifts = TokenShifts.from_table(table, torch.tensor([1, 4, 5])).eval()
    torch.nn.init.normal_(shifts.shifts)
    # The second text is empty.
    features = {"input_ids": torch.tensor([1, 2, 4, 4, 0, 5]), "offsets": torch.tensor([0, 2, 2, 5])}
    expected = shifts(table(dict(features)))["sentence_embedding"]
    unshifted_ids = [0, 2, 3, 6]
    unshifted_weights = table.embedding.weight[unshifted_ids]
    shifts.merge_into_table(table)
    assert torch.allclose(table(dict(features))["sentence_embedding"], expected, atol=1e-6)
    assert torch.equal(table.embedding.weight[unshifted_ids], unshifted_weights)


def test_find_nearest_neighbors_reranks_embedding_candidates_with_tfidf(monkeypatch):
    monkeypatch.setattr("simcse_st.similarity.MAX_BLOCK_ELEMENTS", 1000)  # Forces several blocks.
    embeddings = np.random.default_rng(0).normal(size=(80, 8)).astype(np.float32)
    texts = list(build_messages(80).text)
    cosines = cosine_similarity(embeddings) - 9 * np.eye(80)
    lexical_cosines = cosine_similarity(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit_transform(texts))
    neighbor_indices = find_nearest_neighbors(embeddings, texts)
    expected_candidates = np.argsort(-cosines)[:, :CANDIDATE_COUNT]
    assert (np.sort(neighbor_indices) == np.sort(expected_candidates)).all()
    neighbor_scores = np.take_along_axis(0.75 * cosines + 0.25 * lexical_cosines, neighbor_indices, axis=1)
    assert (np.diff(neighbor_scores) <= 1e-5).all()
    assert (find_nearest_neighbors(embeddings, ["🙂"] * 80)[:, 0] == cosines.argmax(1)).all()


def test_propagate_labels_covers_only_labeled_clusters():
    cluster_ids = np.arange(200) % 4
    noise = 0.1 * np.random.default_rng(0).normal(size=(200, 16))
    embeddings = (np.eye(16)[cluster_ids] + noise).astype(np.float32)
    neighbor_indices = find_nearest_neighbors(embeddings, [""] * 200)[:, :8]
    probabilities = propagate_labels(embeddings, neighbor_indices, labeled_indices=np.arange(3), class_ids=np.arange(3))
    assert np.allclose(probabilities, np.eye(4)[cluster_ids][:, :3], atol=0.01)


@pytest.mark.parametrize("has_labels", [False, True])
def test_walk_losses_match_their_formulas(has_labels):
    torch.manual_seed(0)
    head = ResidualHead(5, 7)
    embeddings = torch.randn(12, 5)
    probabilities = torch.rand(12, 3) / 3
    head.narrow.reset_parameters()
    temperature = 0.5
    smoothness = 2.0
    ring_neighbors = ((torch.arange(12) + 1) % 12)[:, None]  # A walk of 3 steps from row i ends at row i + 3.
    walk_arguments = (head, embeddings, ring_neighbors, 3, temperature, smoothness)
    if has_labels:
        loss = ClassWalkLoss(*walk_arguments, class_probabilities=probabilities, labeled_indices=torch.tensor([7]))
        row_indices = [7, 1, 10, 4]
    else:
        loss = WalkLoss(*walk_arguments)
        row_indices = [0, 1, 3, 4]

    residuals = head.compute_residual(embeddings[row_indices]).detach().numpy()
    exp_logits = np.exp(cosine_similarity(embeddings[row_indices].numpy() + residuals) / temperature)
    squared_differences = ((residuals[:2] - residuals[2:]) ** 2).sum(1)
    if has_labels:
        off_diagonal = 1 - np.eye(4)
        batch_probabilities = probabilities[row_indices].numpy()
        no_class_probabilities = 1 - batch_probabilities.sum(1)[:, None]
        is_walk_partner = np.eye(4)[[2, 3, 0, 1]]
        targets = batch_probabilities @ batch_probabilities.T + no_class_probabilities * is_walk_partner
        targets *= off_diagonal
        log_probabilities = np.log(exp_logits / (exp_logits * off_diagonal).sum(1)[:, None])
        contrastive_loss = -((targets * log_probabilities).sum(1) / targets.sum(1)).mean()
        smoothness_loss = squared_differences[1:].mean()  # The walk from the labeled row is exempt.
    else:
        contrastive_loss = -np.log(np.diag(exp_logits[:2, 2:]) / exp_logits[:2, 2:].sum(1)).mean()
        smoothness_loss = squared_differences.mean()
    expected = contrastive_loss + smoothness * smoothness_loss
    assert loss(torch.tensor([0, 1])).item() == pytest.approx(expected, rel=1e-5)


def test_each_export_outperforms_the_base_model_on_unseen_texts(training_results, train_kwargs):
    base_precision = compute_mean_average_precision(train_kwargs["base_model"])
    for result in training_results.values():
        assert compute_mean_average_precision(result.model_path) > base_precision + 0.1


def test_adapt_preserves_the_encoder_and_prompt_and_reports_no_score(training_results, train_kwargs):
    run = training_results["adapt"].run
    exported_model = SentenceTransformer(training_results["adapt"].model_path)
    base_model = SentenceTransformer(train_kwargs["base_model"])
    assert all(map(torch.equal, exported_model[0].parameters(), base_model[0].parameters()))
    assert exported_model.prompts[exported_model.default_prompt_name] == "red: "
    assert run.dev is None
    assert run.test is None
    assert run.verdicts == []
    assert run.strength == 0.6


@pytest.mark.parametrize(
    ("run_name", "expected_card_text"),
    [("adapt", "worse than its base model"), ("labels", "score is of a trial head"), ("static", "this domain only")],
)
def test_publish_uploads_stock_modules_and_states_the_purpose(
    hub, training_results, data_directory, run_name, expected_card_text
):
    publish(training_results[run_name].folder, "me/model")
    files = hub.repos["me/model"].files
    assert all(entry["type"].startswith("sentence_transformers.models.") for entry in json.loads(files["modules.json"]))
    assert expected_card_text in files["README.md"].decode()
    assert not re.search(rb"\bNone\b", files["README.md"])
    uploaded_bytes = b"".join(files.values())
    for private_text in (str(data_directory), *build_messages(20).text):
        assert private_text.encode() not in uploaded_bytes


@pytest.mark.parametrize("run_name", ["labels", "static"])
def test_resume_equals_an_uninterrupted_run(training_results, run_configurations, tmp_path, monkeypatch, run_name):
    recipe, recipe_settings = run_configurations[run_name]
    expected = training_results[run_name]
    commit_checkpoint = RunDirectory.commit_checkpoint

    def commit_then_interrupt(self, checkpoint_directory, metadata):
        commit_checkpoint(self, checkpoint_directory, metadata)
        if checkpoint_directory == self.get_staged_checkpoint_path(3):
            raise KeyboardInterrupt

    monkeypatch.setattr(RunDirectory, "commit_checkpoint", commit_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, **recipe_settings, save_seconds=0, out=tmp_path)
    run = train(recipe, **recipe_settings, resume=True, out=tmp_path).run
    assert torch.equal(load_run_weights(tmp_path), load_run_weights(expected.folder))
    assert run.model_extra == expected.run.model_extra
    assert run.trial == expected.run.trial


def test_adapt_with_few_labels_trains_on_all_and_holds_out_only_for_the_trial_head(
    train_kwargs, data_directory, tmp_path, monkeypatch
):
    label_counts = []

    def record_label_count(embeddings, neighbor_indices, labeled_indices, class_ids):
        label_counts.append(len(labeled_indices))
        return propagate_labels(embeddings, neighbor_indices, labeled_indices, class_ids)

    monkeypatch.setattr(adapt, "propagate_labels", record_label_count)
    run = train("adapt", **train_kwargs | {"max_steps": 2}, labels=data_directory / "few.csv", out=tmp_path).run
    exported_label_count, trial_label_count = label_counts
    assert run.labels == exported_label_count == 30
    assert run.dev is None
    assert run.test is None
    assert trial_label_count <= exported_label_count - run.trial.trained.count
    # A near-duplicate may leave one class too small to hold out two texts.
    assert run.trial.trained.count in (2 * TOPIC_COUNT - 2, 2 * TOPIC_COUNT)
    with pytest.raises(SimCSEError, match="were training or validation data"):
        evaluate(tmp_path, data=data_directory / "few.csv")


def test_adapt_with_many_labels_selects_the_strength_on_held_out_labels(train_kwargs, data_directory, tmp_path, caplog):
    caplog.set_level("INFO")
    run = train("adapt", **train_kwargs, labels=data_directory / "many.csv", out=tmp_path).run
    split_sizes = (run.labels, run.dev.trained.count, run.test.trained.count)
    assert split_sizes == pytest.approx((108, 36, 36), rel=0.1)  # A few near-duplicates are dropped.
    assert run.trial is None
    assert run.dev.sentences_in_training == run.test.sentences_in_training == 0
    assert [split_name for split_name, _ in run.reported] == ["test"]
    assert run.test.difference.verdict == "better"
    logged_scores = re.findall(r"([\d.]+) at (\d\.\d+)", caplog.text)
    score_by_strength = {float(strength): float(score) for score, strength in logged_scores}
    assert len(score_by_strength) == 4
    assert score_by_strength[run.strength] == max(score_by_strength.values())
    assert run.dev.trained.map == pytest.approx(score_by_strength[run.strength], abs=0.01)


def test_adapt_exports_the_base_model_if_every_strength_lowers_the_validation_score(train_kwargs, tmp_path):
    base_model = SentenceTransformer(train_kwargs["base_model"])
    texts = list(build_messages(100, seed=2).text)
    scores = base_model.similarity_pairwise(base_model.encode(texts[:50]), base_model.encode(texts[50:])).clamp(0, 1)
    validation_path = tmp_path / "dev.csv"
    pd.DataFrame({"sentence1": texts[:50], "sentence2": texts[50:], "score": scores}).to_csv(validation_path)
    result = train("adapt", **train_kwargs | {"max_steps": 5}, dev=validation_path, out=tmp_path / "run")
    assert result.run.kept_start
    assert result.card_sections.settings["Strength"] == 0
    assert np.allclose(SentenceTransformer(result.model_path).encode(texts), base_model.encode(texts), atol=1e-5)


def test_static_agreement_matches_the_export_on_held_out_texts(training_results, data_directory):
    texts = pd.read_csv(data_directory / "tickets.csv").text.to_numpy()
    held_out_indices, training_indices = np.split(np.random.default_rng(0).permutation(900), [90])
    training_signatures = SignatureSet.from_texts(list(texts[np.sort(training_indices)]))
    held_out_indices = held_out_indices[~training_signatures.match_texts(list(texts[held_out_indices]))]
    student_embeddings = SentenceTransformer(training_results["static"].model_path).encode(list(texts))
    teacher_embeddings = SentenceTransformer(training_results["adapt"].model_path).encode(list(texts))

    def find_top_k_neighbors(embeddings):
        return np.argsort(-embeddings[held_out_indices] @ embeddings[training_indices].T)[:, :10]

    neighbor_pairs = zip(
        find_top_k_neighbors(student_embeddings), find_top_k_neighbors(teacher_embeddings), strict=True
    )
    overlaps = [len(set(student_row) & set(teacher_row)) / 10 for student_row, teacher_row in neighbor_pairs]
    expected = {
        "texts": len(held_out_indices),
        "cosine": (student_embeddings * teacher_embeddings).sum(1)[held_out_indices].mean(),
        "shared_neighbours": np.mean(overlaps),
    }
    run = training_results["static"].run
    assert run.train_rows == 810
    assert run.agreement == pytest.approx(expected, abs=2e-3)
    assert expected["cosine"] > 0.8


def test_static_model_is_a_valid_base_model_for_a_sweep_and_for_static(
    training_results, train_kwargs, data_directory, tmp_path
):
    overrides = {"base_model": training_results["static"].folder, "max_steps": 2, "test": data_directory / "many.csv"}
    sweep("adapt", vary=["walk=1,4"], seeds=[1], out=tmp_path, **train_kwargs | overrides)
    assert sorted(json.loads(path.read_text())["settings"]["walk"] for path in tmp_path.rglob("run.json")) == [1, 4]
    assert train("static", **train_kwargs | overrides, out=tmp_path / "static").run.test.difference


@pytest.mark.parametrize(
    ("recipe", "texts", "expected_message"),
    [
        ("adapt", SENTENCES[:400] * 3, "distinct texts, and adapt requires at least 800"),
        ("static", SENTENCES[:400], "static requires at least 800"),
        ("adapt", [" ".join(SENTENCES[start : start + 30]) for start in range(900)], "simcse-st index"),
    ],
)
def test_train_rejects_an_unsuitable_corpus_before_writing(train_kwargs, tmp_path, recipe, texts, expected_message):
    (tmp_path / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
    with pytest.raises(SimCSEError, match=expected_message):
        train(recipe, **train_kwargs | {"train": tmp_path / "texts.txt"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_adapt_samples_a_large_corpus(train_kwargs, tmp_path):
    build_messages(31_000)[["text"]].to_csv(tmp_path / "large.csv", index=False)
    method = adapt.AdaptMethod(make_recipe("adapt", **train_kwargs | {"train": tmp_path / "large.csv"}))
    corpus = method.read_data().train
    assert corpus.info.records == 31_000
    assert corpus.info.sampled == 30_000
    assert len(corpus.table) <= 30_000


def test_static_accepts_a_teacher_with_a_byte_level_tokenizer(train_kwargs, encoder_paths, tmp_path):
    result = train("static", **train_kwargs | {"base_model": encoder_paths["roberta"], "max_steps": 2}, out=tmp_path)
    student_tokenizer = SentenceTransformer(result.model_path).tokenizer
    teacher_tokenizer = SentenceTransformer(encoder_paths["roberta"]).tokenizer
    text = f"{SENTENCES[0]} Größe <mask>"
    expected_ids = teacher_tokenizer.encode(text, add_special_tokens=False)
    assert student_tokenizer.encode(text, add_special_tokens=False).ids == expected_ids
