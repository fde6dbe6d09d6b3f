"""The invariants and the sampling rates of token augmentation."""

from collections import Counter

import numpy as np
import pytest
from factories import SENTENCES, build_toy_model
from hypothesis import given
from hypothesis import strategies as st
from packed_batches import build_batch
from token_lists import to_token_lists
from transformers import AutoTokenizer

from simcse_st.tokenization.augmentation import TokenAugmenter, shift_positions
from simcse_st.tokenization.bulk_tokenizer import tokenize_texts
from simcse_st.tokenization.sequences import TokenFrame, TokenSequences

# The vocabulary of the `synthetic_views` fixture.
FILLER_ID = 1
PUNCTUATION_IDS = (2, 3)
PERIOD_ID = 4
WORD_IDS = range(10, 20)
VIEW_COUNT = 4000


@pytest.fixture(scope="module", params=["bert", "roberta"])
def tokenizer(request, encoder_paths):
    return AutoTokenizer.from_pretrained(encoder_paths[request.param])


@pytest.fixture(scope="module")
def corpus(tokenizer):
    return tokenize_texts(tokenizer, [*SENTENCES[:300], ".", "a"], 30)


@pytest.fixture(scope="module")
def synthetic_views():
    """Augmented views of `WORD_IDS` followed by a period, keyed by the value of `preserve_order`."""
    sentence = [*WORD_IDS, PERIOD_ID]
    batch = TokenSequences(np.tile(sentence, VIEW_COUNT), np.full(VIEW_COUNT, len(sentence)))
    views = {}
    for preserve_order in (True, False):
        augmenter = TokenAugmenter(
            np.zeros(20, bool),
            np.array([FILLER_ID]),
            filler_probabilities=np.array([1.0]),
            punctuation_ids=np.array(PUNCTUATION_IDS),
            period_ids=np.array([PERIOD_ID]),
            preserve_order=preserve_order,
        )
        views[preserve_order] = to_token_lists(augmenter(batch, np.random.default_rng(0)))
    return views


def extract_word_ids(view):
    return [token_id for token_id in view if token_id in WORD_IDS]


def is_rotated(view):
    word_ids = extract_word_ids(view)
    return word_ids != sorted(word_ids)


def test_fit_derives_common_tokens_from_corpus(tokenizer, corpus):
    sentence_counts = Counter()
    for sentence in to_token_lists(corpus):
        sentence_counts.update(set(sentence))
    expected = sorted(token_id for token_id, count in sentence_counts.items() if count >= 0.15 * len(corpus))
    augmenter = TokenAugmenter.fit(corpus, tokenizer, preserve_order=False)
    assert np.flatnonzero(augmenter.is_common).tolist() == expected


@given(st.integers(0, 2**31), st.booleans())
def test_augmenter_is_deterministic_and_uses_only_source_tokens(tokenizer, corpus, seed, preserve_order):
    augmenter = TokenAugmenter.fit(corpus, tokenizer, preserve_order=preserve_order)
    views = to_token_lists(augmenter(corpus, np.random.default_rng(seed)))
    assert views == to_token_lists(augmenter(corpus, np.random.default_rng(seed)))
    insertable_ids = set(augmenter.punctuation_ids)
    if not preserve_order:
        insertable_ids.update(augmenter.filler_ids)
    for view, sentence in zip(views, to_token_lists(corpus), strict=True):
        assert 0 < len(view) <= len(sentence) + 5 + max(2, 0.32 * (len(sentence) + 1))
        assert set(view) <= set(sentence) | insertable_ids
        if preserve_order:
            # `in` consumes the iterator, so this checks for a subsequence of the sentence with every token duplicated.
            remaining_ids = iter(np.repeat(sentence, 2).tolist())
            assert all(token_id in remaining_ids for token_id in view if token_id not in insertable_ids)


def test_augmenter_deletes_tokens_at_configured_rates(tokenizer, corpus):
    augmenter = TokenAugmenter.fit(corpus, tokenizer, preserve_order=True)
    common_retained = []
    rare_retained = []
    for seed in range(10):
        views = to_token_lists(augmenter(corpus, np.random.default_rng(seed)))
        for view, sentence in zip(views, to_token_lists(corpus), strict=True):
            for token_id in sentence:
                if sentence.count(token_id) == 1 and token_id not in augmenter.punctuation_ids:
                    retained = common_retained if augmenter.is_common[token_id] else rare_retained
                    retained.append(token_id in view)
    assert np.mean(common_retained) == pytest.approx(0.6 * 0.95, abs=0.03)
    assert np.mean(rare_retained) == pytest.approx(0.95, abs=0.03)


def test_shift_positions_applies_one_offset_after_first_token(tokenizer, corpus):
    sequences = TokenFrame.from_tokenizer(tokenizer).wrap_sequences(corpus)
    shifted = shift_positions(sequences, np.random.default_rng(0))
    sequence_offsets = np.split(shifted.position_ids - shifted.token_offsets, shifted.starts[1:])
    assert all(offsets[0] == 0 and len(set(offsets[1:])) == 1 for offsets in sequence_offsets)
    assert {offsets[1] for offsets in sequence_offsets} == set(range(25))


def test_augmenter_rotates_30_percent_unless_order_is_preserved(synthetic_views):
    assert not any(map(is_rotated, synthetic_views[True]))
    rotation_rate = np.mean([is_rotated(view) for view in synthetic_views[False]])
    # One rotation in ten moves only the period, which leaves the words in order.
    assert rotation_rate == pytest.approx(0.3 * 0.9, abs=0.025)


def test_augmenter_inserts_filler_in_half_of_views_unless_order_is_preserved(synthetic_views):
    assert not any(FILLER_ID in view for view in synthetic_views[True])
    assert np.mean([FILLER_ID in view for view in synthetic_views[False]]) == pytest.approx(0.5, abs=0.025)


def test_augmenter_duplicates_up_to_a_third_of_tokens(synthetic_views):
    complete_views = [view for view in synthetic_views[True] if set(WORD_IDS) <= set(view)]
    duplicate_histogram = Counter(len(extract_word_ids(view)) - len(WORD_IDS) for view in complete_views)
    assert set(duplicate_histogram) == {0, 1, 2, 3}
    assert min(duplicate_histogram.values()) > 0.15 * len(complete_views)


def test_augmenter_deletes_half_of_final_periods(synthetic_views):
    # Random deletion removes 5% of the periods first. If a period was duplicated, one copy always remains.
    expected = 0.95 * (0.5 + 0.5 * 1.5 / 11)
    assert np.mean([PERIOD_ID in view for view in synthetic_views[True]]) == pytest.approx(expected, abs=0.025)


def test_augmenter_inserts_up_to_four_punctuation_tokens(synthetic_views):
    punctuation_histogram = Counter(sum(map(view.count, PUNCTUATION_IDS)) for view in synthetic_views[True])
    frequencies = [punctuation_histogram[count] / VIEW_COUNT for count in range(5)]
    assert frequencies == pytest.approx([0.2] * 5, abs=0.025)


@pytest.mark.parametrize("views", ["dropout", "altered"])
def test_collator_changes_tokens_and_positions_only_for_altered_views(encoder_paths, views):
    batch = build_batch(build_toy_model(encoder_paths["bert"]), {"text": SENTENCES[:8]}, views)
    first_view, second_view = batch["input_ids"].chunk(2)
    assert first_view.equal(second_view) == (views == "dropout")
    has_shifted_positions = "position_ids" in batch and batch["position_ids"][8:, 1].max() > 1
    assert has_shifted_positions == (views == "altered")
