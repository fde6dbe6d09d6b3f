"""A toy retrieval task: a query names its document by a keyword that the document does not contain."""

import random

import pandas as pd
from factories import SENTENCES

DOCUMENT_COUNT = 60
SEEN_DOCUMENT_COUNT = 12  # the documents that training queries point to
_WORDS = sorted({word for text in SENTENCES for word in text.lower().split() if word.isalpha() and len(word) > 3})
random.Random(0).shuffle(_WORDS)
KEYWORDS = _WORDS[:DOCUMENT_COUNT]
DOCUMENTS = {f"page-{index}.md": " ".join(SENTENCES[index * 17 : index * 17 + 2]) for index in range(DOCUMENT_COUNT)}


def build_questions(document_indices, seed):
    rng = random.Random(seed)
    return [
        {
            "question": " ".join([KEYWORDS[index], *rng.sample(_WORDS[DOCUMENT_COUNT:], 3)]),
            "document": f"page-{index}.md",
        }
        for index in document_indices
    ]


def write_retrieval_files(directory):
    """Write documents/, questions.csv and test-questions.csv, of which 12 have a document that no other has."""
    (directory / "documents").mkdir()
    for name, text in DOCUMENTS.items():
        (directory / "documents" / name).write_text(text, encoding="utf-8")
    seen_indices = list(range(SEEN_DOCUMENT_COUNT))
    pd.DataFrame(build_questions(seen_indices * 14, 0)).to_csv(directory / "questions.csv", index=False)
    test_questions = build_questions(seen_indices * 2 + list(range(40, 52)), 1)
    pd.DataFrame(test_questions).to_csv(directory / "test-questions.csv", index=False)
