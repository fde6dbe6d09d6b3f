"""Keyword search across spellings and languages, and the cost of chunking a long line."""

import random

import pytest
from factories import SENTENCES
from sentence_transformers import SentenceTransformer

from simcse_st import Index
from simcse_st.retrieval import stemming
from simcse_st.retrieval.chunking import TextChunker
from simcse_st.retrieval.keywords import compute_passage_terms, extract_query_keywords, get_terms_version

TEXT_BY_QUERY = {
    "Lodz": "The office in Łódź is closed.",
    "WROCŁAW": "The office in Wroclaw is closed.",
    "KIRIK": "Ekran kırık geldi",
    "istanbul": "İSTANBUL",
    "Tromso": "Flights to Tromsø",
    "كتب": "كَتَبَ الوَلَدُ",
    "احمد": "أحـــمد",
    "4711": "رقم ٤٧١١",
    "שלום": "שָׁלוֹם עוֹלָם",
    "subscription": "My sub\u00adscrip\u00adtion ended.",
    "pass\u200bword": "The pass\u2060word\u200e expired.",
    "退款": "我的退\u200b款",
    "C#": "A library for C#.",
    "c++": "A library for C++17.",
    "C": "A library for C.",
    "F♯": "A library for F#/.NET",
    "Rechnung": "Die Rechnungen sind falsch.",
    "Häuser": "Das Haus ist alt.",
    "Lieferung": "Lieferungen verspätet",
    "annuler": "Ma commande a été annulée.",
    "cheval": "Les chevaux sont dans le pré.",
    "devolucion": "Las devoluciones no han llegado.",
    "pagamenti": "Il pagamento non è arrivato.",
    "cancelar": "O meu pedido foi cancelado.",
    "boek": "De boeken zijn niet geleverd.",
    "faktura": "Jag har inte fått fakturorna.",
    "przesyłka": "Nie mam przesyłki.",
    "kitap": "Kitapları çok geç geldi",
    "talo": "Olen talossa.",
    "карта": "Я потерял карту.",
    "новая": "Это новый телефон.",
    "κάρτα": "Οι κάρτες άργησαν",
    "طلب": "الطلبات لم تصل",
    "लड़का": "लड़कों का खेल",
    "connecting": "The connections failed.",
}


@pytest.fixture(scope="module")
def model(encoder_paths):
    return SentenceTransformer(encoder_paths["bert"], device="cpu")


@pytest.fixture(scope="module")
def multilingual_index(model, tmp_path_factory):
    search_index = Index(tmp_path_factory.mktemp("keywords"), model)
    search_index.add([*TEXT_BY_QUERY.values(), "The car is red."], range(len(TEXT_BY_QUERY) + 1))
    return search_index


@pytest.mark.parametrize(("query", "expected_text"), TEXT_BY_QUERY.items())
def test_search_keywords_matches_variant(multilingual_index, query, expected_text):
    assert [hit["text"] for hit in multilingual_index.search(query, mode="keywords")] == [expected_text]


def test_search_hybrid_distinguishes_symbol_names(multilingual_index):
    hit_lists = multilingual_index.search_many(["which library is for C#?", "which library is for C++?"], 1)
    assert [hits[0]["text"] for hits in hit_lists] == [TEXT_BY_QUERY["C#"], TEXT_BY_QUERY["c++"]]


def test_search_keywords_ignores_foreign_stems_in_english_text(multilingual_index):
    assert stemming.stem_word("cares", "french") == "car"
    assert multilingual_index.search("cares", mode="keywords") == []


def test_search_keywords_counts_word_with_two_stems_once(model, tmp_path):
    search_index = Index(tmp_path, model)
    search_index.add(["Elle est annulée"], ["a"])
    assert len(compute_passage_terms("Elle est annulée")) == 4
    scores = [search_index.search(query, mode="keywords")[0]["score"] for query in ("annulée", "elle")]
    assert scores[0] == scores[1]


def test_search_keywords_counts_inflections_in_query_once(multilingual_index):
    hits = multilingual_index.search("connection connected connections", mode="keywords")
    assert hits == multilingual_index.search("connection", mode="keywords") != []


def test_passage_terms_match_query_keywords_under_any_detected_language():
    rng = random.Random(0)
    words = " ".join(TEXT_BY_QUERY.values()).split()
    for _ in range(200):
        sample = rng.sample(words, 4)
        passage_terms = set(compute_passage_terms(" ".join(sample)))
        for word in sample:
            assert all(passage_terms.intersection(keyword) for keyword in extract_query_keywords(word.upper()))


def test_stem_word_supports_every_listed_language():
    assert all(stemming.stem_word("a", language.name) for language in stemming._LANGUAGES)


def test_get_terms_version_changes_with_stemmer(monkeypatch):
    version = get_terms_version()
    monkeypatch.setattr(stemming.Stemmer, "version", lambda: "99.0")
    assert get_terms_version() != version


class RecordingTextSplitter:
    def __init__(self, text_splitter):
        self.text_splitter = text_splitter
        self.input_lengths = []

    def chunk_indices(self, text):
        self.input_lengths.append(len(text))
        return self.text_splitter.chunk_indices(text)


@pytest.mark.parametrize(
    "text",
    [
        " ".join(SENTENCES[:400]).replace(".", "").lower(),
        "猫🙂" * 5_000,
        "x" * 10_000 + " " * 10_000 + "end",
        "Title\n\n" + "word " * 4_000,
    ],
    ids=["words", "unspaced", "long_token", "heading"],
)
def test_compute_spans_bounds_splitter_input_for_long_line(model, text):
    splitter = TextChunker(model)
    recorder = RecordingTextSplitter(splitter._text_splitter)
    splitter._text_splitter = recorder
    spans = splitter.compute_spans(text)
    assert max(recorder.input_lengths) <= 32 * 128 < len(text)
    assert sum(recorder.input_lengths) <= 2 * len(text)
    assert all(len(model.tokenizer.encode(text[start:stop])) <= 128 for start, stop in spans)
    covered_offsets = set()
    for start, stop in spans:
        covered_offsets.update(range(start, stop))
    assert all(offset in covered_offsets for offset, character in enumerate(text) if not character.isspace())


def test_compute_spans_keeps_words_whole_at_window_boundaries(model):
    text = " ".join(SENTENCES[:400]).replace(".", "")
    chunks = [text[start:stop] for start, stop in TextChunker(model).compute_spans(text)]
    assert len(chunks) > 20
    assert set(" ".join(chunks).split()) == set(text.split())
