"""Search results, and the verification of an index's model."""

import io
import json
import math
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import transformers
from factories import SENTENCES, save_encoder
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import zscore
from sentence_transformers import CrossEncoder, SentenceTransformer

from simcse_st import Index, SimCSEError, index, search
from simcse_st.cli.main import main
from simcse_st.retrieval import nearest, ranking
from simcse_st.retrieval.chunking import TextChunker
from simcse_st.retrieval.filters import FilterCondition, MetadataColumn

QUERY = "Where is the train?"


@pytest.fixture
def sentence_index(encoder_paths, tmp_path):
    shutil.copytree(encoder_paths["bert"], tmp_path / "model")
    return index(tmp_path / "model", SENTENCES[:150], tmp_path / "index")


@pytest.fixture(scope="module")
def model(encoder_paths):
    return SentenceTransformer(encoder_paths["bert"], device="cpu")


@pytest.fixture(scope="module")
def chunker(model):
    return TextChunker(model)


def compute_reference_scores(model, query, texts):
    return model.similarity(model.encode_query(query), model.encode_document(texts))[0].numpy()


def build_expected_ranking(texts, scores, top_k=10):
    return [(texts[row], pytest.approx(scores[row], abs=1e-4)) for row in np.argsort(-scores, kind="stable")[:top_k]]


def get_hit_texts_and_scores(search_index, query, top_k=10, **options):
    return [(hit["text"], hit["score"]) for hit in search_index.search(query, top_k, **options)]


@given(st.integers(0, 10**6), st.integers(1, 300), st.integers(1, 30))
def test_select_best_passages_matches_a_stable_sort(seed, row_count, top_k):
    rng = np.random.default_rng(seed)
    scores = rng.choice([-np.inf, -1, 0, 1, 2], row_count).astype("f4")
    document_numbers = np.sort(rng.integers(0, 40, row_count))
    best_row_by_document = {}
    for row in sorted(np.flatnonzero(np.isfinite(scores)), key=lambda row: -scores[row]):
        best_row_by_document.setdefault(document_numbers[row], row)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nearest, "_SAMPLE_STRIDE", 4)
        assert (
            nearest.select_best_passages(scores, document_numbers, top_k).tolist()
            == list(best_row_by_document.values())[:top_k]
        )


def test_vector_search_matches_brute_force_after_add(sentence_index, model, capsys):
    assert sentence_index.add(SENTENCES[140:200]) == 50
    assert main(["search", str(sentence_index.directory), QUERY, "--mode", "vectors", "--top-k", "20", "--json"]) == 0
    hits = json.loads(capsys.readouterr().out)
    expected = build_expected_ranking(SENTENCES, compute_reference_scores(model, QUERY, SENTENCES[:200]), 20)
    assert [(hit["text"], hit["score"]) for hit in hits] == expected
    assert search(sentence_index.directory, SENTENCES[6])[0]["id"] == "7"


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_vector_search_uses_the_model_similarity_function(encoder_paths, tmp_path, monkeypatch, similarity):
    monkeypatch.setattr("simcse_st.similarity._DISTANCE_CHUNK_SIZE", 7)
    monkeypatch.setattr(nearest, "_MAX_BLOCK_ELEMENTS", 70)
    custom_model = SentenceTransformer(encoder_paths["bert"], device="cpu", similarity_fn_name=similarity)
    results = index(custom_model, SENTENCES[:30], tmp_path).search_many(SENTENCES[40:45], mode="vectors")
    for query, hits in zip(SENTENCES[40:45], results, strict=True):
        assert [(hit["text"], hit["score"]) for hit in hits] == build_expected_ranking(
            SENTENCES, compute_reference_scores(custom_model, query, SENTENCES[:30])
        )


def test_keyword_and_hybrid_scores_match_their_formulas(model, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    words = ["red", "green", "blue", "black", "train", "dog", "rain", "tea"]
    texts = [" ".join(rng.choice(words, size, p=np.arange(8, 0, -1) / 36)) for size in rng.integers(2, 30, 60)]
    search_index = Index(tmp_path, model)
    search_index.add(["tea tea tea", *texts], range(61))
    search_index.remove(["0"])
    word_counts = [Counter(text.split()) for text in texts]
    lengths = np.array([counter.total() for counter in word_counts])

    def compute_bm25(word):
        counts = np.array([counter[word] for counter in word_counts])
        idf = math.log(1 + (60 - (counts > 0).sum() + 0.5) / ((counts > 0).sum() + 0.5))
        return idf**1.5 * counts * 2.2 / (counts + 1.2 * (0.6 + 0.4 * lengths / 100))

    query = "Red teas"
    keyword_weights = 0.03 + 0.0027 * lengths
    cosines = compute_reference_scores(model, query, texts)

    def compute_hybrid_scores(bm25_scores):
        scores = zscore(cosines) + keyword_weights * zscore(bm25_scores)
        top_hit_similarities = (
            compute_reference_scores(model, texts[scores.argmax()], texts) - cosines.mean()
        ) / cosines.std()
        return scores + 0.4 * top_hit_similarities.clip(0)

    assert get_hit_texts_and_scores(search_index, query, mode="keywords") == build_expected_ranking(
        texts, compute_bm25("red") + compute_bm25("tea")
    )
    assert get_hit_texts_and_scores(search_index, query) == build_expected_ranking(
        texts, compute_hybrid_scores(compute_bm25("red") + compute_bm25("tea"))
    )
    monkeypatch.setattr(ranking, "_MIN_OCCURRENCE_BUDGET", sum(counter["tea"] for counter in word_counts))
    assert get_hit_texts_and_scores(search_index, query) == build_expected_ranking(
        texts, compute_hybrid_scores(compute_bm25("tea"))
    )


def test_hybrid_search_ranks_exact_identifiers_first(sentence_index):
    identifiers = ["E4012", "E4021", "ERR-77-12", "ERR-12-77", "0x80070005", "551234", "XKQZTR", "ERR_RESET", "1.21.0"]
    sentence_index.add(
        [f"{text} It says {identifier}." for text, identifier in zip(SENTENCES[200:], identifiers, strict=False)],
        identifiers,
    )
    for query_template in ("{}", "what does error {} mean?", SENTENCES[3] + " ({})"):
        assert [
            hits[0]["id"]
            for hits in sentence_index.search_many([query_template.format(identifier) for identifier in identifiers])
        ] == identifiers
    assert [sentence_index.search(query)[0]["id"] for query in ("e-4012 again", "xkqztr")] == ["E4012", "XKQZTR"]


@pytest.mark.parametrize("mode", ["hybrid", "keywords"])
def test_search_matches_keywords_in_any_script(model, tmp_path, mode):
    texts = {
        "退款": "我的退款还没有到账",
        "猫": "门口有一只猫在睡觉",
        "パスワード": "パスワードを忘れてしまいました",
        "ﾛｸﾞｲﾝ": "ログインできません",
        "พัสดุ": "ฉันยังไม่ได้รับพัสดุเลย",
        "배송": "배송이 늦어요",
        "E404": "页面显示E404错误",
        "CAFE": "Un café, s'il vous plaît",
        "हिन्दी": "मुझे हिन्दी पसंद है",
    }
    search_index = index(model, list(texts.values()), tmp_path)
    assert [hits[0]["text"] for hits in search_index.search_many(list(texts), mode=mode)] == list(texts.values())


def test_search_does_not_parse_the_query_as_fts5_syntax(model, tmp_path):
    search_index = index(model, ["cats and dogs", "not near", "other"], tmp_path)
    for query in ('"cats', "cats*", "terms: cats", "-cats", "^cats", "(cats", "cats\0'; --", "cats AND birds"):
        assert [hit["id"] for hit in search_index.search(query, mode="keywords")] == ["1"]
    assert search_index.search("NEAR(", mode="keywords")[0]["id"] == "2"
    with pytest.raises(SimCSEError, match="not valid Unicode"):
        search_index.search("caf\udce9")
    assert search_index.search("?!", mode="keywords") == []
    assert len(search_index.search("?!")) == 3


def test_search_finds_a_paragraph_deep_in_a_long_document(model, tmp_path):
    target_sentence = "The spare key lies under the green flowerpot."
    document_directory = tmp_path / "docs"
    document_directory.mkdir()
    (document_directory / "long.md").write_text(
        "\n\n".join([" ".join(SENTENCES[:240]), target_sentence, " ".join(SENTENCES[240:260])])
    )
    (document_directory / "short.txt").write_text(SENTENCES[300])
    (document_directory / "index.json").write_text("{}")
    (document_directory / "figure.png").write_bytes(b"")
    search_index = index(model, document_directory, tmp_path / "index", document_prompt="find the passage: ")
    hits = search_index.search(target_sentence)
    assert [hit["id"] for hit in hits] == ["long.md", "short.txt"]
    assert target_sentence in hits[0]["passage"]
    assert len(hits[0]["text"].partition(target_sentence)[0].split()) > 2000
    for sentence in SENTENCES[:260:13]:
        passage = search_index.search(sentence, mode="keywords")[0]["passage"]
        assert sentence in passage
        assert len(model.tokenizer.encode("find the passage: " + passage)) <= 128


@given(
    st.lists(
        st.tuples(st.sampled_from([*SENTENCES[:9], "猫🙂" * 70]), st.sampled_from([" ", "\n", "\r\n\r\n"])), max_size=40
    )
)
def test_chunker_passages_fit_the_model_and_cover_the_text(chunker, model, segments):
    text = "".join(sentence + separator for sentence, separator in segments)
    spans = chunker.compute_spans(text)
    assert all(len(model.tokenizer.encode(text[start:stop])) <= 128 for start, stop in spans)
    for offset, character in enumerate(text):
        assert character.isspace() or any(start <= offset < stop for start, stop in spans)


def test_search_applies_conditions_before_ranking(model, tmp_path):
    rows = []
    for number in range(30):
        status = "closed" if number % 2 else "open"
        rows.append(f'T-{number},"{SENTENCES[number]}",{status},{number},2024-03-{number + 1:02} 09:30')
    (tmp_path / "a.csv").write_text("\n".join(['id,text,status,"Größe ""x"".y",created', *rows]))
    search_index = index(model, tmp_path / "a.csv", tmp_path / "index", keep=["status", 'Größe "x".y', "created"])
    search_index.remove(["T-10"])
    all_hits = search_index.search(QUERY, 30, mode="vectors")
    hits = search_index.search(
        QUERY, 3, mode="vectors", where=["status=open", 'Größe "x".y >= 9', "created<=2024-03-17"]
    )
    assert hits == [hit for hit in all_hits if hit["id"] in ("T-12", "T-14", "T-16")]
    assert search_index.search(QUERY, where="created=2024-03-02")[0]["fields"]["status"] == "closed"
    assert search_index.search(QUERY, where="status=lost") == []
    with pytest.raises(SimCSEError, match="has no metadata column 'state'"):
        search_index.search(QUERY, where="state=open")


@pytest.mark.parametrize(
    ("condition", "cells", "expected"),
    [
        ("x>9", ["10", "9", "", "N/A", "9.5", "-1e3"], [0, 4]),
        ("x=7", ["7", "7.0", "007", "seven"], [0, 1]),
        ("x=007", ["7", "007"], [1]),
        ("x=12345678901234567890", ["12345678901234567891", "12345678901234567890"], [1]),
        ("x!=a=b", ["a=b", "", "a"], [1, 2]),
        ("x=", ["a", ""], [1]),
        ("x>2024-06-01", ["2024-06-01T23:59:00", "2024-06-02", "", "2024-06-01T23:00:00-05:00"], [1]),
        ("x<2024-06-01T12:00", ["2024-06-01 11:59", "2024-06-01 12:00"], [0]),
        ("x<2024-04-01", ["03/04/2024", "25/03/2024"], [1]),
        ("x<2024-04-01", ["03/04/2024", "04/25/2024"], [0]),
        ("x<2024-04-01", ["3 April 2024", "2 March 2024"], [1]),
        ("x<2024-04-01", ["03/04/2024", "05/06/2024"], "ambiguous"),
        ("x>1", ["2", "1 or 5"], "'1 or 5', which is not a number"),
        ("x>1", ["high", "low"], "not a number"),
        ("x>high", ["high"], "a range needs"),
        ("x", ["a"], "expected a column"),
    ],
)
def test_condition_matches_expected_cells_or_raises(condition, cells, expected):
    if isinstance(expected, str):
        with pytest.raises(SimCSEError, match=expected):
            MetadataColumn("x", cells).match_rows(FilterCondition.from_string(condition))
    else:
        assert (
            np.flatnonzero(MetadataColumn("x", cells).match_rows(FilterCondition.from_string(condition))).tolist()
            == expected
        )


def test_search_answers_each_stdin_line_before_reading_the_next(sentence_index, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{QUERY}\n\nzebra\n"))
    results = search(sentence_index.directory, top_k=2)
    assert next(results) == sentence_index.search(QUERY, 2)
    assert sys.stdin.tell() == len(QUERY) + 1
    sentence_index.add(["A zebra."], ["new"])
    assert next(results) == []
    assert next(results)[0]["id"] == "new"


def test_index_detects_id_and_title_columns(model, tmp_path):
    (tmp_path / "a.csv").write_text("Team ID,Ticket ID,Subject,Description\n7,1001,Late,It is late.\n7,1002,Lost,\n")
    hits = index(model, tmp_path / "a.csv", tmp_path / "index").search("late")
    assert [(hit["id"], hit["text"]) for hit in hits] == [("1001", "Late It is late."), ("1002", "Lost")]


def test_index_stores_and_reuses_prompts(encoder_paths, tmp_path):
    index(encoder_paths["bert"], SENTENCES[:20], tmp_path, query_prompt="find: ", document_prompt="text: ")
    index(encoder_paths["bert"], SENTENCES[20:25], tmp_path)
    index(encoder_paths["bert"], tmp_path, tmp_path, overwrite=True)
    Index(tmp_path).add(SENTENCES[25:30])
    reference_model = SentenceTransformer(
        encoder_paths["bert"], device="cpu", prompts={"query": "find: ", "document": "text: "}
    )
    expected = build_expected_ranking(SENTENCES, compute_reference_scores(reference_model, QUERY, SENTENCES[:30]), 30)
    assert get_hit_texts_and_scores(Index(tmp_path), QUERY, 30, mode="vectors") == expected
    with pytest.raises(SimCSEError, match="mismatch in prompts"):
        index(encoder_paths["bert"], ["new"], tmp_path, query_prompt="other: ")


def test_index_stores_and_reuses_pooling(encoder_paths, tmp_path):
    index(encoder_paths["bert"], SENTENCES[:9], tmp_path, pooling="cls")
    reference_model = SentenceTransformer(encoder_paths["bert"], device="cpu")
    reference_model[1].pooling_mode = "cls"
    assert get_hit_texts_and_scores(Index(tmp_path), QUERY, mode="vectors") == build_expected_ranking(
        SENTENCES, compute_reference_scores(reference_model, QUERY, SENTENCES[:9])
    )


def test_index_rejects_different_weights_at_the_same_path(sentence_index, tmp_path):
    reader = Index(sentence_index.directory)
    reader.search(QUERY)
    save_encoder("bert", tmp_path / "model", seed=1)
    for operation in (
        lambda: search(sentence_index.directory, QUERY),
        lambda: Index(sentence_index.directory).add(["new"]),
    ):
        with pytest.raises(SimCSEError, match=r"another model .* re-embed"):
            operation()
    rebuilt_index = index(tmp_path / "model", sentence_index.directory, sentence_index.directory, overwrite=True)
    scores = compute_reference_scores(
        SentenceTransformer(str(tmp_path / "model"), device="cpu"), QUERY, SENTENCES[:150]
    )
    assert get_hit_texts_and_scores(reader, QUERY, mode="vectors") == build_expected_ranking(SENTENCES, scores)
    assert rebuilt_index.add(["new"]) == 1
    assert len(list(sentence_index.directory.glob("store*"))) == 2


@pytest.mark.parametrize("change", ["pooling", "prompt", "length", "normalizer", "vocabulary"])
def test_search_rejects_a_modified_model(sentence_index, tmp_path, change):
    model = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    assert Index(sentence_index.directory, model).search(QUERY) == sentence_index.search(QUERY)
    if change == "pooling":
        model[1].pooling_mode = "cls"
    elif change == "prompt":
        model.prompts["query"] = "find: "
    elif change == "length":
        model.max_seq_length = 64
    elif change == "normalizer":
        model.tokenizer.backend_tokenizer.normalizer.strip_accents = False
    else:
        model.tokenizer.add_tokens(["zzzz"])
    with pytest.raises(SimCSEError, match="another model"):
        Index(sentence_index.directory, model).search(QUERY)


def test_search_rejects_an_in_memory_model_after_further_training(sentence_index):
    in_memory_index = Index(sentence_index.directory, sentence_index.model)
    in_memory_index.search(QUERY)
    sentence_index.model[0].model.embeddings.LayerNorm.bias.data[0] += 0.05
    with pytest.raises(SimCSEError, match="mismatch in weights"):
        in_memory_index.search(QUERY)


def test_search_accepts_a_moved_or_resaved_model(sentence_index, tmp_path):
    expected = sentence_index.search(QUERY)
    SentenceTransformer(str(tmp_path / "model")).save(str(tmp_path / "resaved"), create_model_card=False)
    (tmp_path / "both").mkdir()
    for name in ("model", "index"):
        shutil.move(tmp_path / name, tmp_path / "both")
    assert search(tmp_path / "both/index", QUERY) == expected
    shutil.rmtree(tmp_path / "both/model")
    with pytest.raises(SimCSEError, match="pass --model"):
        search(tmp_path / "both/index", QUERY)
    assert search(tmp_path / "both/index", QUERY, model=tmp_path / "resaved") == expected


@pytest.mark.parametrize("architecture", ["roberta", "decoder"])
def test_search_accepts_a_model_as_release_0_1_0_loaded_it(encoder_paths, tmp_path, architecture):
    model_directory = encoder_paths["roberta"]
    if architecture == "decoder":
        model_directory = shutil.copytree(encoder_paths["bert"], tmp_path / "model")
        config = transformers.GPT2Config(vocab_size=2200, n_positions=128, n_embd=32, n_layer=1, n_head=2)
        transformers.GPT2Model(config).save_pretrained(model_directory)
    reference_model = SentenceTransformer(str(model_directory), device="cpu")
    index(reference_model, SENTENCES[:9], tmp_path / "index")
    expected = build_expected_ranking(SENTENCES, compute_reference_scores(reference_model, QUERY, SENTENCES[:9]))
    assert get_hit_texts_and_scores(Index(tmp_path / "index", model_directory), QUERY, mode="vectors") == expected


def test_search_reranks_the_top_100_hits(sentence_index, encoder_paths, tmp_path):
    model_directory = shutil.copytree(encoder_paths["bert"], tmp_path / "reranker")
    with pytest.raises(SimCSEError, match="not a cross-encoder"):
        sentence_index.search(QUERY, reranker=model_directory)
    classifier = transformers.BertForSequenceClassification.from_pretrained(encoder_paths["bert"], num_labels=1)
    classifier.save_pretrained(model_directory)
    candidates = [hit["text"] for hit in sentence_index.search(QUERY, 100)]
    expected = [
        candidates[hit["corpus_id"]] for hit in CrossEncoder(str(model_directory)).rank(QUERY, candidates, top_k=5)
    ]
    assert [hit["text"] for hit in sentence_index.search(QUERY, 5, reranker=model_directory)] == expected


def test_search_finds_images_by_text(get_run, toy_data_directory, tmp_path):
    hits = index(get_run("clip").folder, toy_data_directory / "images", tmp_path).search("a blue square", 5)
    assert [int(Path(hit["id"]).stem) % 5 for hit in hits] == [2] * 5
