"""Reported scores use only rows that neither trained a model nor selected it, however the model was derived."""

import shutil

import numpy as np
import pandas as pd
import pytest
from factories import DEV_PATH, SENTENCES, build_labeled_rows, read_directory_contents, serve_datasets, write_jsonl
from loopback_hub import MockRepository
from sentence_transformers import SentenceTransformer

from simcse_st import SimCSEError, evaluate, export, load_run, publish, train
from simcse_st.cli import formatting
from simcse_st.losses.walks import ClassWalkLoss
from simcse_st.pipeline.runner import TrainingResult
from simcse_st.runs import Difference


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verdicts")
    labels = pd.DataFrame(build_labeled_rows(150))
    labels.to_csv(directory / "labels.csv", index=False)
    edited_labels = labels.sort_values("text").assign(text=lambda table: table.text.str.upper() + " (ref 17)")
    edited_labels.to_json(directory / "edited.jsonl", orient="records", lines=True)
    return directory


@pytest.fixture(scope="module")
def train_kwargs(encoder_paths):
    return {
        "base_model": encoder_paths["learner"],
        "max_steps": 2,
        "batch_size": 8,
        "learning_rate": 1e-3,
        "precision": "fp32",
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def supervised_result(train_kwargs, data_directory):
    """A run that trains on every row of labels.csv."""
    overrides = {"train": data_directory / "labels.csv", "dev": "none", "max_steps": 30, "batch_size": 32}
    return train("sup", **train_kwargs | overrides, out=data_directory / "run")


@pytest.mark.parametrize("model_origin", ["run", "moved run", "export", "copy", "hub", "loaded", "derived run"])
def test_evaluate_rejects_an_edited_copy_of_the_training_labels(
    supervised_result, train_kwargs, data_directory, toy_data_directory, hub, tmp_path, monkeypatch, model_origin
):
    model = supervised_result.folder
    if model_origin == "moved run":
        model = shutil.copytree(model, tmp_path / "moved")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-machine"))
    elif model_origin == "export":
        model = export(model, tmp_path / "export")
    elif model_origin == "copy":
        model = shutil.copytree(supervised_result.model_path, tmp_path / "copy")
    elif model_origin == "hub":
        model = "me/model"
        publish(supervised_result.folder, model)
        assert not any(name.endswith(".npz") for name in hub.repos[model].files)
    elif model_origin == "loaded":
        model = SentenceTransformer(supervised_result.model_path)
    elif model_origin == "derived run":
        overrides = {"base_model": model, "train": toy_data_directory / "mine.txt", "dev": "none"}
        model = train("unsup", **train_kwargs | overrides, out=tmp_path / "derived").folder
    with pytest.raises(SimCSEError, match=r"150 of the 150 rows of edited\.jsonl were training or validation data"):
        evaluate(model, data=data_directory / "edited.jsonl")


def test_evaluate_scores_only_the_unseen_rows_of_a_mixed_file(supervised_result, data_directory, tmp_path):
    unseen_rows = pd.DataFrame({"text": SENTENCES[300:500:5], "label": ["red", "blue"] * 20})
    unseen_rows.to_csv(tmp_path / "unseen.csv", index=False)
    pd.concat([pd.read_csv(data_directory / "labels.csv"), unseen_rows]).to_csv(tmp_path / "mixed.csv", index=False)
    scores = evaluate(supervised_result.folder, data=[tmp_path / "unseen.csv", tmp_path / "mixed.csv"])
    assert scores["mixed"] == scores["unseen"]
    assert evaluate(supervised_result.folder, data=tmp_path / "mixed.csv", include_seen=True)["mixed"]["texts"] > 100


def test_train_rejects_a_test_set_that_trained_the_base_model(
    supervised_result, train_kwargs, data_directory, toy_data_directory, tmp_path
):
    overrides = {"base_model": supervised_result.folder, "train": toy_data_directory / "mine.txt", "dev": "none"}
    with pytest.raises(SimCSEError, match="pass other data as --test"):
        train("unsup", **train_kwargs | overrides, test=data_directory / "edited.jsonl", out=tmp_path)


def test_train_drops_near_duplicates_of_an_explicit_test_set(train_kwargs, tmp_path):
    test_rows = pd.DataFrame({"text": SENTENCES[:100:5], "label": ["red", "blue"] * 10})
    test_rows.to_csv(tmp_path / "test.csv", index=False)
    (tmp_path / "corpus.txt").write_text("\n".join([*SENTENCES[500:700:5], *(test_rows.text + " #12")]))
    data_kwargs = {"train": tmp_path / "corpus.txt", "dev": "none", "test": tmp_path / "test.csv"}
    run = train("unsup", **train_kwargs | data_kwargs, out=tmp_path / "run").run
    assert run.train_rows == 40
    assert run.test.trained.count == 20
    assert run.train_data.skipped == {"near-duplicates of dev or test": 20}


@pytest.mark.parametrize("recipe", ["sup", "sbert"])
def test_train_evaluates_user_pairs_on_held_out_pairs(train_kwargs, tmp_path, recipe):
    documents = [" ".join(SENTENCES[start : start + 4]) for start in range(300, 900, 6)]
    pairs = pd.DataFrame({"query": SENTENCES[:300:3], "document": documents})
    if recipe == "sbert":
        pairs["score"] = np.arange(100) % 7 / 2
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    run = train(recipe, **train_kwargs, train=tmp_path / "pairs.csv", out=tmp_path / "run").run
    assert run.dev.data.split == "held out for dev"
    assert run.test.data.split == "held out for test"
    assert run.test.sentences_in_training == 0
    tokenizer = SentenceTransformer(train_kwargs["base_model"]).tokenizer
    document_lengths = [len(tokenizer.encode(document)) for document in documents]
    assert run.settings["max_length"] >= np.percentile(document_lengths, 90) > 32


def test_train_evaluates_nli_triplets_on_stsb(train_kwargs, hub, tmp_path):
    serve_datasets(hub)
    run = train("sup", **train_kwargs, train="princeton-nlp/datasets-for-simcse/nli_for_simcse.csv", out=tmp_path).run
    assert run.test.data.hub_id == "sentence-transformers/stsb"
    assert run.settings["max_length"] == 32


def test_trial_head_trains_on_no_test_text_when_labels_are_sampled(train_kwargs, tmp_path, monkeypatch):
    created_losses = []
    original_init = ClassWalkLoss.__init__

    def record_instance(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        created_losses.append(self)

    monkeypatch.setattr(ClassWalkLoss, "__init__", record_instance)
    labels = pd.DataFrame({"text": SENTENCES[:1000], "label": [f"class {index % 100}" for index in range(1000)]})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    labels[:900].to_csv(tmp_path / "corpus.csv", index=False, columns=["text"])
    data_kwargs = {"train": tmp_path / "corpus.csv", "labels": tmp_path / "labels.csv", "records": 810}
    run = train("adapt", **train_kwargs | data_kwargs, hidden_units=8, out=tmp_path / "run").run
    trial_loss = created_losses[1]
    assert trial_loss.labeled_indices.min() >= 0
    assert len(trial_loss.centered_embeddings) <= run.train_rows - 0.8 * run.trial.trained.count


def test_adapt_rejects_a_directory_of_long_documents(train_kwargs, tmp_path):
    for start in range(0, 1000, 20):
        (tmp_path / f"{start}.md").write_text("\n".join(SENTENCES[start : start + 20]))
    with pytest.raises(SimCSEError, match="100% of the files"):
        train("adapt", **train_kwargs, train=tmp_path, out=tmp_path / "run")


def test_record_compares_with_the_recorded_base_model(train_kwargs, encoder_paths, toy_data_directory, hub, tmp_path):
    hub.repos["owner/base"] = MockRepository(read_directory_contents(encoder_paths["learner"]))
    overrides = {"base_model": "owner/base", "train": toy_data_directory / "mine.txt", "dev": "none"}
    run_directory = train("unsup", **train_kwargs | overrides, out=tmp_path).folder
    hub.repos["owner/base"].commit(read_directory_contents(encoder_paths["bert"]))
    with pytest.raises(SimCSEError, match="cannot be verified"):
        evaluate(run_directory, data=DEV_PATH, record=True, before=encoder_paths["bert"])
    evaluate(run_directory, data=DEV_PATH, record=True)
    expected = evaluate(encoder_paths["learner"], data=DEV_PATH)["dev"]["spearman"]
    assert load_run(run_directory).evaluations[0].start.spearman == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("corpus_ids", "expected_message"),
    [([*range(250), 3], "more than once|repeat"), (range(1000, 1250), "lacks 1 of the 1 documents")],
)
def test_evaluate_rejects_inconsistent_beir_ids(encoder_paths, tmp_path, corpus_ids, expected_message):
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\t3\t1\n")
    write_jsonl(tmp_path / "queries.jsonl", [{"_id": "q", "text": SENTENCES[3]}])
    rows = [{"_id": corpus_id, "text": text} for corpus_id, text in zip(corpus_ids, SENTENCES, strict=False)]
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    with pytest.raises(SimCSEError, match=expected_message):
        evaluate(encoder_paths["bert"], data=tmp_path)


def test_evaluate_rejects_tfidf_without_scored_pairs(encoder_paths, data_directory):
    with pytest.raises(SimCSEError, match="tfidf requires scored pairs"):
        evaluate(encoder_paths["bert"], data=data_directory / "labels.csv", baselines=["tfidf"])


@pytest.mark.parametrize(("interval", "suggests_publishing"), [((-3, -1), False), ((1, 3), True)])
def test_summary_suggests_publishing_unless_worse(get_run, interval, suggests_publishing):
    result = get_run("unsup")
    run = result.run.model_copy(deep=True)
    run.test.difference = Difference(value=interval[0], interval=interval, p_value=0)
    summary = formatting.format_training_result(TrainingResult(result.folder, run), {})
    assert ("Publish it" in summary) == suggests_publishing


def test_card_names_the_model_and_its_method(get_run):
    card = publish(get_run("unsup").folder, "me/ticket-model", dry_run=True).card
    card_body = card.split("---\n\n")[1]
    title, first_sentence = card_body.split("\n\n")[:2]
    assert title == "# ticket-model"
    assert "trained with unsupervised SimCSE on mine.txt" in first_sentence
