"""`evaluate` on the STS suite, scored pairs and BEIR directories, with baselines."""

import json
from pathlib import Path

import ir_measures
import numpy as np
import pytest
from factories import DEV_PATH, SENTENCES, TEST_PATH, serve_datasets, write_jsonl
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

from simcse_st import SimCSEError, STSBEvaluator, evaluate, train
from simcse_st.cli.main import main
from simcse_st.encoding import bulk_encoder
from simcse_st.evaluation.suite import STS_TASK_SIZES


def write_beir_directory(directory, documents, queries, qrels):
    for file_stem, texts in (("corpus", documents), ("queries", queries)):
        records = [{"_id": index, "text": text} for index, text in enumerate(texts)]
        write_jsonl(directory / f"{file_stem}.jsonl", records)
    lines = ["query-id\tcorpus-id\tscore\n"]
    for query_id, grades in qrels.items():
        lines += [f"{query_id}\t{document_id}\t{grade}\n" for document_id, grade in grades.items()]
    (directory / "qrels").mkdir()
    (directory / "qrels/test.tsv").write_text("".join(lines))


def test_evaluate_suite_matches_stock_evaluator_from_directory_and_hub(hub, encoder_paths, tmp_path, capsys):
    tables = serve_datasets(hub)
    for task_name, table in tables.items():
        table.to_csv(tmp_path / f"{task_name}.csv", index=False)
    assert main(["evaluate", encoder_paths["bert"], "--suite", "sts", "--data-dir", str(tmp_path), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert list(results) == [*STS_TASK_SIZES, "mean"]
    assert results == evaluate(encoder_paths["bert"], suite="sts")

    model = SentenceTransformer(encoder_paths["bert"], device="cpu")
    expected = []
    for task_name in STS_TASK_SIZES:
        columns = tables[task_name].to_dict("list").values()
        expected.append(100 * EmbeddingSimilarityEvaluator(*columns)(model)["spearman_cosine"])
    assert len(set(expected)) == 7
    actual = [metrics["spearman"] for metrics in results.values()]
    assert actual == pytest.approx([*expected, np.mean(expected)], abs=0.05)


def test_evaluate_compares_models_with_first(get_run, capsys):
    models = [str(get_run(name).folder) for name in ("unsup", "robust")]
    results = evaluate(*models, data=DEV_PATH, baselines=["tfidf"], include_seen=True)
    first_metrics, second_metrics, tfidf_metrics = (metrics["dev"] for metrics in results.values())
    assert second_metrics["difference"] == second_metrics["spearman"] - first_metrics["spearman"]
    assert "p_value" not in first_metrics
    assert tfidf_metrics["interval"][0] < tfidf_metrics["spearman"] < tfidf_metrics["interval"][1]
    assert tfidf_metrics["p_value"] < 0.05

    flags = ["--data", str(DEV_PATH), "--geometry", str(TEST_PATH), "--baselines", "tfidf", "--include-seen"]
    assert main(["evaluate", *models, *flags]) == 0
    assert f"{second_metrics['spearman']:.2f}" in capsys.readouterr().out


def test_evaluate_requires_before_when_base_model_is_not_found(get_run):
    with pytest.raises(SimCSEError, match="pass it as --before"):
        evaluate(get_run("unsup").folder, data=TEST_PATH, baselines=["untrained"])


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_evaluate_beir_matches_trec_eval(encoder_paths, tmp_path, monkeypatch, similarity):
    """Relevance is graded, a document with the query's id is excluded, and the model's similarity function ranks."""
    monkeypatch.setattr(bulk_encoder, "CHUNK_SIZE", 50)
    model = SentenceTransformer(encoder_paths["bert"], similarity_fn_name=similarity)
    rng = np.random.default_rng(0)
    documents = SENTENCES[:130]
    queries = SENTENCES[:4] + [" ".join(text.split()[:4]) for text in SENTENCES[4:9]]
    qrels = {}
    for query_index in range(8):
        judged_indices = rng.permutation(135)[:40]  # five of these ids are not in the corpus
        qrels[str(query_index)] = {str(index): int(rng.integers(5)) for index in judged_indices}
    qrels["0"] = dict.fromkeys(qrels["0"], 0)  # a query with no relevant document
    write_beir_directory(tmp_path, documents, queries, qrels)

    score_matrix = model.similarity(model.encode(queries[:8]), model.encode(documents)).tolist()
    trec_run = {}
    for query_index, scores in enumerate(score_matrix):
        trec_run[str(query_index)] = {str(index): score for index, score in enumerate(scores) if index != query_index}
    measures = {"ndcg@10": ir_measures.nDCG @ 10, "recall@10": ir_measures.R @ 10, "recall@100": ir_measures.R @ 100}
    expected = ir_measures.calc_aggregate(measures.values(), qrels, trec_run)

    (metrics,) = evaluate(model, data=tmp_path).values()
    for name, measure in measures.items():
        assert metrics[name] == pytest.approx(100 * expected[measure])
    assert metrics["queries"] == 8
    assert metrics["documents"] == 130


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_evaluate_pairs_uses_model_similarity_function(encoder_paths, similarity):
    model = SentenceTransformer(encoder_paths["bert"], similarity_fn_name=similarity)
    evaluator = STSBEvaluator.load(DEV_PATH)
    stock_evaluator = EmbeddingSimilarityEvaluator(*evaluator.text_columns, evaluator.pairs.gold_scores)
    expected = pytest.approx(100 * stock_evaluator(model)[f"spearman_{similarity}"], abs=0.02)
    assert evaluate(model, data=DEV_PATH)["dev"]["spearman"] == expected
    assert evaluator.compute_primary_metric(model) == expected


def test_evaluate_scores_each_distinct_base_model(get_run, fast_train_kwargs, encoder_paths, tmp_path, monkeypatch):
    overrides = {"base_model": encoder_paths["roberta"], "dev": "none", "test": "none", "max_steps": 1}
    roberta_run_directory = train(**fast_train_kwargs | overrides, out=tmp_path).folder
    run_directories = [get_run("unsup").folder, get_run("robust").folder, roberta_run_directory]
    monkeypatch.chdir(Path(encoder_paths["bert"]).parent)
    results = evaluate(*run_directories, data=TEST_PATH, baselines=["start"])
    baseline_scores = {name: metrics["test"]["spearman"] for name, metrics in list(results.items())[3:]}
    roberta_score = evaluate(encoder_paths["roberta"], data=TEST_PATH)["test"]["spearman"]
    assert baseline_scores == {
        "the starting model": pytest.approx(get_run("unsup").run.test.start.spearman),
        f"the starting model of {roberta_run_directory}": roberta_score,
    }
