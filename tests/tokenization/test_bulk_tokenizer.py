"""`BulkTokenizer`, compared with the transformers tokenizer that it wraps."""

import pytest
from factories import SENTENCES
from hypothesis import given
from hypothesis import strategies as st
from token_lists import to_token_lists
from transformers import AutoTokenizer, CanineTokenizer

from simcse_st.tokenization.bulk_tokenizer import BulkTokenizer, tokenize_texts
from simcse_st.tokenization.sequences import TokenFrame

SUBSTRINGS = [
    *SENTENCES[:4],
    " ",
    " " * 700,
    "\n\t",
    "a" * 90,
    "[MASK]",
    "<mask>",
    "[new]",
    "É",
    "\u0301",
    "\0",
    "中文",
    ",",
]
TEXT_STRATEGY = st.lists(st.tuples(st.sampled_from(SUBSTRINGS), st.sampled_from([1, 1, 2, 40])), max_size=4).map(
    lambda repetitions: "".join(substring * count for substring, count in repetitions)
)


@pytest.fixture(scope="module", params=["bert", "roberta"])
def tokenizer(request, encoder_paths):
    tokenizer = AutoTokenizer.from_pretrained(encoder_paths[request.param])
    tokenizer.add_tokens(["[new]"])
    return tokenizer


@given(
    texts=st.lists(TEXT_STRATEGY, min_size=1, max_size=4),
    extra_text_count=st.sampled_from([0, 32]),  # 32 more texts enable tokenization by word
    max_length=st.integers(1, 40),
    prompt=st.sampled_from(["", "find: "]),
)
def test_bulk_tokenizer_matches_truncated_stock_tokens(tokenizer, texts, extra_text_count, max_length, prompt):
    texts = texts + SENTENCES[:extra_text_count]
    untruncated_ids = tokenizer([prompt + text for text in texts], add_special_tokens=False)["input_ids"]
    sequences, is_truncated = BulkTokenizer(tokenizer, max_length)(texts, prompt)
    assert to_token_lists(sequences) == [token_ids[:max_length] for token_ids in untruncated_ids]
    assert is_truncated.tolist() == [len(token_ids) > max_length for token_ids in untruncated_ids]


def test_tokenize_texts_reads_only_prefix_of_long_text(tokenizer, monkeypatch):
    tokenized_texts = []
    original_tokenize = BulkTokenizer._tokenize_without_truncation

    def record_and_tokenize(self, texts):
        tokenized_texts.extend(texts)
        return original_tokenize(self, texts)

    monkeypatch.setattr(BulkTokenizer, "_tokenize_without_truncation", record_and_tokenize)
    assert tokenize_texts(tokenizer, [" ".join(SENTENCES)], 30).lengths.tolist() == [30]
    assert sum(map(len, tokenized_texts)) < 1000


def test_tokenize_texts_ignores_and_preserves_padding_and_truncation_settings(tokenizer):
    tokenizer(["a", "a b c"], padding=True, truncation=True, max_length=4)
    original_padding = tokenizer.backend_tokenizer.padding
    original_truncation = tokenizer.backend_tokenizer.truncation
    assert tokenize_texts(tokenizer, ["a", "a a a a a a"]).lengths.tolist() == [1, 6]
    assert tokenizer.backend_tokenizer.padding == original_padding
    assert tokenizer.backend_tokenizer.truncation == original_truncation


def test_tokenize_texts_does_not_split_multiword_added_token(encoder_paths):
    tokenizer = AutoTokenizer.from_pretrained(encoder_paths["bert"])
    tokenizer.add_tokens(["new york"])
    added_token_id = len(tokenizer) - 1
    assert to_token_lists(tokenize_texts(tokenizer, ["New York"] * 40)) == [[added_token_id]] * 40


def test_token_frame_supports_slow_tokenizer():
    assert TokenFrame.from_tokenizer(CanineTokenizer()) == TokenFrame((0xE000,), (0xE001,))
