"""Near-duplicate detection, and the splits and confidence intervals that depend on it."""

import numpy as np
import pytest
from datasets import Dataset
from factories import SENTENCES
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr

from simcse_st import LabelEvaluator
from simcse_st.data.rows import ReadResult
from simcse_st.evaluation import bootstrap
from simcse_st.evaluation.near_duplicates import SignatureSet, group_near_duplicates
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.evaluation.splits import LabelSplitter, split_pairs
from simcse_st.methods.splits import hold_out_labels
from simcse_st.recipes import make_recipe
from simcse_st.runs import DataInfo

MESSAGES = SENTENCES[::7]
DISCLAIMER = "This message is confidential and is meant for its addressee alone. If it is not for you, delete it."
EDITS = {
    "reference number": lambda text, rng: f"{text} (ref #{rng.integers(10**6)})",
    "order code": lambda text, rng: f"[ORD-{rng.integers(10**4)}-X] {text}",
    "case and punctuation": lambda text, rng: rng.choice([text.upper(), text.lower()]) + "!" * rng.integers(4),
    "greeting": lambda text, rng: f"{rng.choice(['Hi,', 'Dear team,', ''])} {text} {rng.choice(['Thanks', ''])}",
    "address": lambda text, rng: f"{text} {''.join(rng.choice(list('abcdefgh'), 9))}@example.com",
    "disclaimer": lambda text, rng: f"{text} {rng.integers(99)} {DISCLAIMER}",
}


@pytest.mark.parametrize("edit_name", EDITS)
def test_group_near_duplicates_joins_copies_and_separates_messages(edit_name):
    rng = np.random.default_rng(0)
    texts = []
    for message in MESSAGES:
        texts += [EDITS[edit_name](message, rng) for _ in range(4)]
    groups = group_near_duplicates(texts).reshape(-1, 4)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) >= 0.95 * len(MESSAGES)


@pytest.mark.parametrize(
    ("text", "duplicate", "unrelated_text"),
    [
        ("我的银行卡昨天被扣了两次款，订单1234", "我的银行卡昨天被扣了两次款。订单9876", "请问怎样修改收货地址"),
        ("Моя посылка до сих пор не пришла", "моя посылка до сих пор не пришла!", "Как сменить пароль"),
        ("4711", "4711", "98265"),
        ("🙂🙂", "🙂🙂!", "🚗🔥"),
    ],
)
def test_match_texts_finds_duplicates_in_any_script(text, duplicate, unrelated_text):
    is_matched = SignatureSet.from_texts([text]).match_texts([duplicate, unrelated_text, ""])
    assert is_matched.tolist() == [True, False, False]


def test_signatures_match_stored_format():
    signatures = SignatureSet.from_texts(["My card was charged twice."]).signatures
    assert signatures[0, :8].tobytes().hex() == "6497d066a8fcc544"


@given(st.lists(st.integers(1, 24), min_size=2, max_size=6), st.integers(0, 99))
@settings(max_examples=15)
def test_hold_out_labels_keeps_each_message_in_one_split(class_sizes, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(len(class_sizes)).repeat(class_sizes)
    rows = []
    for index, label in enumerate(labels):
        copy_count = rng.integers(1, 5)
        rows += [{"text": f"{MESSAGES[index]} #{copy_index}", "label": str(label)} for copy_index in range(copy_count)]
    info = DataInfo(name="a", origin="file", kind="labelled", records=len(rows), rows=len(rows), sha256="")
    splitter = LabelSplitter(ReadResult(Dataset.from_list(rng.permutation(rows).tolist()), info))
    train_rows, dev_task, test_task = hold_out_labels(make_recipe("sup"), splitter)

    held_out_messages = []
    for task in (dev_task, test_task):
        if task:
            held_out_messages += [text.partition(" #")[0] for text in task.evaluator.sentences]
    assert len(held_out_messages) == len(set(held_out_messages))
    assert set(held_out_messages).isdisjoint(text.partition(" #")[0] for text in train_rows.table["text"])
    assert len(set(train_rows.table["label"])) == len(class_sizes)
    assert bool(test_task) == (sum(size >= 5 for size in class_sizes) > 1)


def test_split_pairs_keeps_shared_answer_in_one_split():
    questions = SENTENCES[:300]
    answers = [SENTENCES[500 + 5 * (index % 100)] for index in range(300)]
    splits = split_pairs([questions, answers], SeenTexts(), ["test", "dev"])
    answer_sets = [{answers[index] for index in indices} for indices in splits.values()]
    assert sum(map(len, answer_sets)) == len(set().union(*answer_sets))
    assert len(splits["test"]) > len(splits["dev"]) >= 5


def test_bootstrap_counts_grouped_duplicates_once():
    rng = np.random.default_rng(0)
    values, scores = rng.normal(size=(2, 50))
    groups = np.arange(50).repeat(4)
    assert np.allclose(bootstrap.bootstrap_mean(values[groups], groups), bootstrap.bootstrap_mean(values))
    bootstrap_samples = bootstrap.bootstrap_spearman(values[groups], scores[groups], groups)
    assert np.allclose(bootstrap_samples, bootstrap.bootstrap_spearman(values, scores))
    assert bootstrap_samples.mean() == pytest.approx(100 * spearmanr(values, scores).statistic, abs=3)


def test_map_reports_regression_on_small_classes_despite_gain_on_large_class():
    rng = np.random.default_rng(0)
    labels = np.concatenate([np.zeros(300, int), np.arange(1, 6).repeat(6)])
    noise = rng.normal(size=(330, 8))
    is_large_class = (labels == 0)[:, None]
    base_embeddings = np.where(is_large_class, noise, 6 * np.eye(8)[labels] + noise / 2)
    tuned_embeddings = np.where(is_large_class, 9 * np.eye(8)[0] + noise, np.eye(8)[labels] + noise)
    evaluator = LabelEvaluator(SENTENCES[:330], labels)
    base_micro_map = evaluator.rank_queries(base_embeddings).average_precisions.mean()
    tuned_micro_map = evaluator.rank_queries(tuned_embeddings).average_precisions.mean()
    assert tuned_micro_map > base_micro_map
    base_result = evaluator.evaluate_embeddings(base_embeddings.astype(np.float32))
    tuned_result = evaluator.evaluate_embeddings(tuned_embeddings.astype(np.float32))
    assert tuned_result.compute_difference(base_result).verdict == "worse"
