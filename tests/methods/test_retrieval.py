"""The retrieval recipe from its files to its verdict, export, report and index."""

import json
import re
import shutil

import ir_measures
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from factories import SENTENCES, write_jsonl
from interruptions import raise_on_call
from retrieval_data import DOCUMENTS, build_questions, write_retrieval_files
from sentence_transformers import CrossEncoder, SentenceTransformer

import simcse_st
from simcse_st.cli.formatting import format_training_result
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.retrieval_data import CorpusBuilder, JudgedQuery
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.methods.retrieval import method, mining
from simcse_st.methods.retrieval.splits import read_retrieval_data
from simcse_st.methods.retrieval.targets import compute_targets
from simcse_st.models.options import LoadOptions
from simcse_st.pipeline.leakage import remove_leakage
from simcse_st.pipeline.run_directory import RunDirectory
from simcse_st.publishing import onnx
from simcse_st.recipes import make_recipe
from simcse_st.retrieval import index_encoder
from simcse_st.retrieval.passage_index import PassageIndex

TEXTS = list(DOCUMENTS.values())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retrieval")
    write_retrieval_files(directory)
    return directory


@pytest.fixture(scope="module")
def settings(directory, encoder_paths):
    data = {"train": directory / "questions.csv", "corpus": directory / "documents"}
    return data | {"base_model": encoder_paths["learner"], "precision": "fp32", "device": "cpu", "batch_size": 32}


@pytest.fixture(scope="module")
def base_model(encoder_paths):
    return SentenceTransformer(encoder_paths["learner"], device="cpu")


@pytest.fixture(scope="module")
def result(directory, settings):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(method, "_MIXED_PSEUDO_QUERY_COUNT", 100)
        options = {"test": directory / "test-questions.csv", "learning_rate": 3e-3, "epochs": 8}
        return simcse_st.train("retrieval", **settings, **options, out=directory / "run")


def compute_reference_ndcg(rankings, questions):
    """Return ir-measures' nDCG@10 for each question's scores by document id."""
    qrels = {str(index): {document: 1} for index, document in enumerate(questions["document"])}
    run = {str(index): scores for index, scores in enumerate(rankings)}
    return 100 * ir_measures.calc_aggregate([ir_measures.nDCG @ 10], qrels, run)[ir_measures.nDCG @ 10]


def compute_stock_ndcg(model, questions, **options):
    queries = model.encode_query(list(questions["question"]), **options)
    similarities = model.similarity(queries, model.encode_document(TEXTS, **options)).tolist()
    return compute_reference_ndcg([dict(zip(DOCUMENTS, row, strict=True)) for row in similarities], questions)


def test_query_tower_gains_and_scores_match_stock_library(result, directory, base_model):
    model = SentenceTransformer(result.model_path)
    questions = pd.read_csv(directory / "test-questions.csv")
    split = result.run.test
    assert split.difference.verdict == "better"
    assert split.trained.headline == pytest.approx(compute_stock_ndcg(model, questions), abs=1e-3)
    assert split.start.headline == pytest.approx(compute_stock_ndcg(base_model, questions), abs=1e-3)
    (unseen,) = split.subsets
    assert unseen.trained.headline == pytest.approx(compute_stock_ndcg(model, questions[24:]), abs=1e-3)
    np.testing.assert_allclose(model.encode_document(TEXTS), base_model.encode(TEXTS), atol=1e-6)
    for text in (format_training_result(result, {}), (result.folder / "model/README.md").read_text()):
        assert "the 12 queries whose documents no training query pointed to" in text
        assert "need not embed your documents again" in text
        assert "BM25" in text


def test_index_of_base_model_takes_query_encoder_and_matches_recorded_scores(result, directory, settings, tmp_path):
    index_directory = tmp_path / "index"
    simcse_st.index(settings["base_model"], directory / "documents", index_directory)
    assert not simcse_st.index(result.folder, directory / "documents", index_directory).last_changes.added_ids
    questions = pd.read_csv(directory / "test-questions.csv")
    index = simcse_st.Index(index_directory)
    for mode, name in {"vectors": "ndcg@10", "hybrid": "ndcg@10_hybrid", "keywords": "ndcg@10_keywords"}.items():
        results = index.search_many(list(questions["question"]), mode=mode)
        rankings = [{hit["id"]: -rank for rank, hit in enumerate(hits)} for hits in results]
        assert result.run.test.trained.values[name] == pytest.approx(compute_reference_ndcg(rankings, questions))


def test_index_with_fingerprint_of_both_towers_still_opens(result, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index_encoder, "extract_tower", lambda model, role: model)  # as release 0.5.0 stored it
        simcse_st.Index(tmp_path, result.folder).add(TEXTS[:1])
    assert simcse_st.Index(tmp_path).search("a", mode="vectors")[0]["text"] == TEXTS[0]


def test_report_lists_only_unseen_queries_as_text(result, directory, settings, tmp_path):
    questions = pd.concat([pd.read_csv(directory / name) for name in ("test-questions.csv", "questions.csv")])
    questions.iloc[:24, 0] += " <i>"
    questions.to_csv(tmp_path / "all.csv", index=False)
    options = {"corpus": directory / "documents", "before": settings["base_model"]}
    page = simcse_st.report(result.folder, tmp_path / "all.csv", tmp_path / "report.html", **options).read_text()
    assert 30 <= int(re.search(r"of the (\d+) queries gained", page)[1]) <= 40  # of 204, of which 36 are test queries
    assert "&lt;i&gt;" in page.partition('id="gained"')[2].partition("</section>")[0]
    assert "<i>" not in page
    scores = simcse_st.evaluate(result.folder, data=directory / "test-questions.csv", corpus=directory / "documents")
    assert scores["test-questions"]["ndcg@10"] == pytest.approx(result.run.test.trained.headline)


def test_publish_uploads_both_towers_privately(result, hub):
    assert simcse_st.publish(result.folder, "me/search").private
    assert {"query_0_Transformer/model.safetensors", "document_0_Transformer/model.safetensors"} <= set(
        hub.repos["me/search"].files
    )


def test_onnx_export_converts_each_tower_to_its_own_file(result, tmp_path, monkeypatch):
    model = SentenceTransformer(result.model_path)
    embeddings = {}  # tests/publishing covers the conversion of one tower, which is slow
    monkeypatch.setattr(onnx, "_write_graph", lambda tower, path: embeddings.update({path.name: tower.encode("a")}))
    onnx.write_onnx(model, tmp_path)
    assert embeddings.keys() == {"query.onnx", "document.onnx"}
    np.testing.assert_allclose(embeddings["query.onnx"], model.encode_query("a"))
    np.testing.assert_allclose(embeddings["document.onnx"], model.encode_document("a"))


def test_documents_alone_claim_no_gain(settings, directory, tmp_path):
    options = {"train": directory / "documents", "corpus": None, "max_steps": 2}
    result = simcse_st.train("retrieval", **settings | options, out=tmp_path / "run")
    assert not result.run.verdicts
    summary = format_training_result(result, {})
    assert "no gain is claimed" in summary
    assert "--corpus" in summary


def test_pseudo_queries_omit_test_queries_that_the_corpus_contains(settings, directory, tmp_path):
    questions = [{"question": text, "document": name} for text, name in zip(SENTENCES[::17], DOCUMENTS, strict=False)]
    write_jsonl(tmp_path / "test.jsonl", questions[:20])
    options = {"train": directory / "documents", "test": tmp_path / "test.jsonl", "max_steps": 6}
    result = simcse_st.train("retrieval", **settings | options, out=tmp_path / "run")
    is_seen = SeenTexts.from_models([result.folder], LoadOptions()).match_rows([[row["question"] for row in questions]])
    assert not is_seen[:20].any()
    assert is_seen[20:].any()


@pytest.mark.parametrize("towers", ["query", "shared"])
def test_resume_with_lora_and_matryoshka_reuses_preparation(settings, directory, tmp_path, monkeypatch, towers):
    options = settings | {"towers": towers, "lora_rank": 2, "matryoshka_dimensions": [8], "query_prompt": "query: "}
    options |= {"max_steps": 3, "batch_size": 4, "save_seconds": 0, "learning_rate": 1e-2, "dev": "none"}
    options |= {"test": directory / "test-questions.csv"}
    expected = simcse_st.train("retrieval", **options, out=tmp_path / "expected")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_call(patch, RunDirectory, "commit_checkpoint", 2)
        simcse_st.train("retrieval", **options, out=tmp_path / "run")
    for target, name in ((method, "compute_targets"), (method, "mine_queries"), (PassageIndex, "_write_index")):
        monkeypatch.delattr(target, name)
    resumed = simcse_st.train("retrieval", **options, out=tmp_path / "run", resume=True)
    assert resumed.run.probe_vectors == expected.run.probe_vectors
    assert not list(resumed.folder.rglob("adapter*"))
    questions = pd.read_csv(directory / "test-questions.csv")
    expected_ndcg = compute_stock_ndcg(SentenceTransformer(resumed.model_path), questions, truncate_dim=8)
    assert resumed.run.test.trained.values["ndcg@10_8"] == pytest.approx(expected_ndcg, abs=1e-3)
    assert resumed.run.test.trained.headline != resumed.run.test.start.headline


@pytest.fixture(scope="module")
def teacher_path(directory, encoder_paths):
    path = shutil.copytree(encoder_paths["bert"], directory / "teacher")
    transformers.BertForSequenceClassification.from_pretrained(path, num_labels=1).save_pretrained(path)
    return path


def test_shared_tower_with_teacher_exports_one_encoder(settings, teacher_path, tmp_path):
    options = {"towers": "shared", "teacher": teacher_path, "max_steps": 2, "batch_size": 4}
    result = simcse_st.train("retrieval", **settings | options, out=tmp_path / "run")
    assert [type(module).__name__ for module in SentenceTransformer(result.model_path)] == ["Transformer", "Pooling"]
    assert result.run.dev_curve[0][1] > 0
    assert result.run.test.data.split == "held out for test"


@pytest.fixture(scope="module")
def chunked_index(directory, base_model):
    """The first document is long, and has several passages."""
    texts = [" ".join(SENTENCES[500:540]), *TEXTS]
    builder = CorpusBuilder(write_jsonl(directory / "long.jsonl", [{"text": text} for text in texts]), (), None)
    index = PassageIndex(*builder.build_table())
    index.open(base_model)
    return index


def test_targets_favor_the_matching_passage_of_a_long_document(chunked_index, base_model):
    query = JudgedQuery(SENTENCES[538], {0: 3, 5: 1, 6: 0})
    targets = compute_targets(chunked_index, base_model, [query.text], [query])
    (candidates,), (probabilities,) = targets.candidates, targets.label_probabilities
    assert len(chunked_index.get_passage_rows(0)) > 2
    assert len(set(candidates)) == len(candidates)
    assert query.text in chunked_index.read_passages([candidates[probabilities.argmax()]])[0]
    document_probabilities = np.bincount(chunked_index.passage_documents[candidates], probabilities)
    assert document_probabilities[[0, 5, 6]] == pytest.approx([0.75, 0.25, 0])


def test_mined_negatives_score_below_the_positive_and_are_never_relevant(
    chunked_index, base_model, teacher_path, monkeypatch
):
    monkeypatch.setattr(mining, "_RELATIVE_MARGIN", 0.002)  # a random model's similarities are all close to 1
    query = JudgedQuery(SENTENCES[538], {0: 1})
    similarities = chunked_index.reader.embeddings @ base_model.encode(query.text, normalize_embeddings=True)
    (mined,) = mining.mine_queries(chunked_index, base_model, [query], 3, None, seed=0)
    is_eligible = (chunked_index.passage_documents != 0) & (similarities <= 0.998 * similarities[mined["positives"]])
    assert mined["negatives"] == np.argsort(-np.where(is_eligible, similarities, -1))[:3].tolist()

    teacher = CrossEncoder(str(teacher_path))
    (mined,) = mining.mine_queries(chunked_index, base_model, [JudgedQuery(query.text, {0: 1, 9: 0})], 2, teacher, 0)
    assert chunked_index.passage_documents[mined["negatives"][0]] == 9
    pairs = [(query.text, text) for text in chunked_index.read_passages(mined["positives"] + mined["negatives"])]
    assert mined["scores"] == pytest.approx(teacher.predict(pairs, activation_fn=torch.nn.Identity()), abs=1e-5)


def read_splits(**settings):
    data = read_retrieval_data(make_recipe("retrieval", **settings), SeenTexts(), [])
    return remove_leakage(data.run_data, SeenTexts(), split_version=2)


def test_held_out_queries_have_no_near_duplicate_in_training(directory, tmp_path):
    questions = build_questions(range(60), 0)
    write_jsonl(
        tmp_path / "q.jsonl", questions + [row | {"question": row["question"].title() + "?"} for row in questions]
    )
    data = read_splits(train=tmp_path / "q.jsonl", corpus=directory / "documents")
    splits = [data.train.table["query"], data.dev.evaluator.sentences, data.test.evaluator.sentences]
    normalized_splits = [{text.lower().rstrip("?") for text in texts} for texts in splits]
    assert list(map(len, normalized_splits)) == [42, 6, 12]
    assert len(set.union(*normalized_splits)) == 60


def test_beir_directory_keeps_training_queries_and_drops_their_test_duplicates(tmp_path):
    questions = build_questions(range(60), 0)
    questions += [questions[0], *({"question": text, "document": "page-0.md"} for text in SENTENCES[:5])]
    write_jsonl(tmp_path / "corpus.jsonl", [{"_id": name, "text": text} for name, text in DOCUMENTS.items()])
    write_jsonl(tmp_path / "queries.jsonl", [{"_id": n, "text": row["question"]} for n, row in enumerate(questions)])
    (tmp_path / "qrels").mkdir()
    for split, numbers in {"train": range(60), "test": range(60, 66)}.items():
        lines = [f"{number}\t{questions[number]['document']}\t1\n" for number in numbers]
        (tmp_path / f"qrels/{split}.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    data = read_splits(train=tmp_path, dev="none")
    assert questions[0]["question"] in data.train.table["query"][:]
    assert data.test.evaluator.sentences == [row["question"] for row in questions[61:]]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"records": 20}, "has 20 queries, and retrieval requires at least 50"),
        ({"corpus": None}, "names files, such as 'page-0.md'"),
        ({"train": "pairs.json", "corpus": None}, "have 1 distinct documents"),
        ({"train": "documents", "towers": "shared"}, "--towers shared requires queries"),
        ({"teacher": "documents"}, "requires --towers shared"),
        ({"test": "documents"}, "--test documents has no test queries"),
        ({"matryoshka_dimensions": [64]}, "must be below the model's embedding dimension, 32"),
    ],
)
def test_unusable_input_is_refused_before_writing(settings, directory, monkeypatch, overrides, expected_message):
    monkeypatch.chdir(directory)
    (directory / "pairs.json").write_text(json.dumps([{"query": "Why?", "positive": "For no reason."}]))
    with pytest.raises(SimCSEError, match=expected_message):
        simcse_st.train("retrieval", **settings | overrides, out="refused")
    assert not (directory / "refused").exists()
