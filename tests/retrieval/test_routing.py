"""`Classifier`, and the threshold and CSV output of `classify`."""

import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents
from sentence_transformers import SentenceTransformer

from simcse_st import Classifier, SimCSEError, classify
from simcse_st.cli.main import main
from simcse_st.retrieval.classifier import FewShotScorer
from simcse_st.retrieval.documents import Documents

EXAMPLES = [
    (f"{word} {word} {word} {word} {number}", word) for word in ("train", "water", "dog") for number in range(8)
]


@pytest.fixture(scope="module")
def model(encoder_paths):
    return SentenceTransformer(encoder_paths["learner"], device="cpu")


class LookupEncoder:
    """Encodes the text "3" as row 3 of `embeddings`."""

    def __init__(self, embeddings):
        self.embeddings = embeddings

    def stream(self, inputs, *, normalize=False):
        rows = self.embeddings[list(map(int, inputs))]
        yield rows / np.linalg.norm(rows, axis=1, keepdims=True) if normalize else rows


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean"])
def test_calibrate_threshold_matches_refitting_without_each_example(similarity):
    rng = np.random.default_rng(0)
    class_indices = np.append(rng.integers(0, 4, 60), 4)  # the last class has one example, which cannot be held out
    encoder = LookupEncoder((np.eye(8)[class_indices] + rng.normal(0, 0.4, (61, 8))).astype(np.float32))

    def create_scorer(rows):
        return FewShotScorer(lambda **_: encoder, similarity, list(map(str, rows)), class_indices[rows])

    correct_scores = []
    for row in range(60):
        (scores,) = create_scorer(np.delete(np.arange(61), row))(Documents.from_texts([str(row)]))
        if scores.argmax() == class_indices[row]:
            correct_scores.append(scores.max())
    assert 39 <= len(correct_scores) < 59  # so the 5% quantile is the second lowest score
    assert create_scorer(np.arange(61)).calibrate_threshold() == pytest.approx(sorted(correct_scores)[1], abs=1e-5)


def test_classifier_abstains_on_off_topic_texts_by_default(model):
    texts = [EXAMPLES[0][0], SENTENCES[0]]
    classifier = Classifier(model, EXAMPLES)
    on_topic, off_topic = classifier.predict(texts)
    assert (on_topic["label"], off_topic["label"]) == ("train", None)
    assert off_topic["score"] == max(off_topic["scores"].values()) < classifier.threshold <= on_topic["score"]
    assert Classifier(model, EXAMPLES * 2).threshold == pytest.approx(classifier.threshold)
    assert Classifier(model, EXAMPLES, threshold=None).predict(texts)[1]["label"] in classifier.labels
    assert classifier.predict([]) == []


def test_classifier_gives_each_thread_its_own_predictions(model):
    classifier = Classifier(model, EXAMPLES)
    with ThreadPoolExecutor(8) as executor:
        scores = list(executor.map(lambda text: classifier.predict([text])[0]["score"], SENTENCES[:24]))
    assert scores == pytest.approx([result["score"] for result in classifier.predict(SENTENCES[:24])], abs=1e-5)


@pytest.mark.parametrize(
    ("examples", "threshold", "message"),
    [
        (EXAMPLES[::8], "auto", "--threshold auto requires 10 examples .* there are 0"),
        (EXAMPLES, float("nan"), "--threshold nan"),
        (EXAMPLES, "0.5", "--threshold '0.5'"),
        (EXAMPLES[:8], "auto", "class_count=1"),
        (["ab", "cd"], "auto", "examples contains 'ab'"),
    ],
)
def test_classifier_rejects_invalid_arguments(model, examples, threshold, message):
    with pytest.raises(SimCSEError, match=message):
        Classifier(model, examples, threshold=threshold)


@pytest.fixture
def ticket_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples.csv").write_text("\n".join(map(",".join, [("text", "label"), *EXAMPLES])))
    (tmp_path / "new.csv").write_text(f"id,text\nT-7,{EXAMPLES[0][0]}\nT-9,=the man is playing a guitar\n")


def test_main_classify_writes_csv_and_abstains_only_with_threshold(encoder_paths, ticket_files, tmp_path, capsys):
    command = ["classify", str(encoder_paths["learner"]), "new.csv", "--examples", "examples.csv", "--out", "out.csv"]
    for flags, expected_unlabeled_ids in (([], []), (["--threshold", "auto"], ["T-9"])):
        assert main([*command, *flags]) == 0
        rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
        assert [row["id"] for row in rows if not row["label"]] == expected_unlabeled_ids
        assert (rows[0]["id"], rows[0]["label"]) == ("T-7", "train")
        assert rows[1]["input"] == "'=the man is playing a guitar"
        assert ("(no label)" in capsys.readouterr().out) == bool(flags)


def test_classify_with_labels_takes_only_a_numeric_threshold(model):
    predictions = classify(model, ["dog", SENTENCES[0]], ["dog", "train"], template="{}", threshold=0.9999)
    assert [(row["id"], row["label"]) for row in predictions] == [("1", "dog"), ("2", None)]
    with pytest.raises(SimCSEError, match="auto requires --examples"):
        classify(model, ["dog"], ["dog", "train"], threshold="auto")


@pytest.mark.parametrize(
    ("out", "message"), [("new.csv", "is an input"), ("examples.csv", "is an input"), ("a.xlsx", "must end in .csv")]
)
def test_classify_rejects_out_before_loading_the_model(ticket_files, tmp_path, out, message):
    original_files = read_directory_contents(tmp_path)
    with pytest.raises(SimCSEError, match=message):
        classify("unused-model", tmp_path / "new.csv", examples="examples.csv", out=out)
    assert read_directory_contents(tmp_path) == original_files
