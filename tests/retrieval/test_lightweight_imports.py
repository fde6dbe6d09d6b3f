"""Removal and keyword search start quickly, because they import no machine learning or table library."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from simcse_st import BulkEncoder
from simcse_st.encoding.protocol import Encoder
from simcse_st.retrieval.classifier import FewShotScorer, predict_labels
from simcse_st.retrieval.documents import Documents

VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/stored/version-1"
HEAVY_PACKAGES = {
    *("torch", "transformers", "sentence_transformers", "datasets", "tokenizers", "huggingface_hub"),
    *("pandas", "pyarrow", "scipy", "sklearn", "PIL"),
}
SCRIPT = """
import json, sys
import simcse_st

directory = sys.argv[1]
assert simcse_st.search(directory, "caffeine", mode="keywords")[0]["id"] == "3"
assert simcse_st.remove(directory, ["1"]) == 1
index = simcse_st.Index(directory)
assert index.remove(["3"]) == 1
assert index.search("caffeine", mode="keywords") == []
assert len(index) == 3
print(json.dumps(list(sys.modules)))
"""


def test_remove_and_keyword_search_import_no_heavy_package(tmp_path):
    index_directory = shutil.copytree(VERSION_1_DIRECTORY / "index", tmp_path / "index")
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, str(index_directory)])
    assert HEAVY_PACKAGES.intersection(json.loads(output)) == set()


def test_bulk_encoder_implements_the_encoder_protocol():
    model = SentenceTransformer(str(VERSION_1_DIRECTORY / "run/model"), device="cpu")
    assert isinstance(BulkEncoder(model), Encoder)


def test_classifier_accepts_any_encoder():
    class LetterCountEncoder:
        def __call__(self, inputs, *, normalize=False):
            return np.array([[text.count("a"), text.count("b")] for text in inputs], np.float32)

        def stream(self, inputs, *, normalize=False):
            yield self(inputs)

    scorer = FewShotScorer(lambda **_: LetterCountEncoder(), "dot", ["a", "b"], np.array([0, 1]))
    predictions = predict_labels([Documents.from_texts(["abb", "aab"])], ["A", "B"], scorer)
    assert [prediction["label"] for prediction in predictions] == ["B", "A"]
