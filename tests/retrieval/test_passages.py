"""Chunks that follow headings, the search for passages, and filters on paths."""

import json
from itertools import pairwise

import pytest
from factories import SENTENCES
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from simcse_st import Index, SimCSEError, index
from simcse_st.cli.main import main
from simcse_st.retrieval.chunking import TextChunker
from simcse_st.retrieval.outline import Outline

FRONT_MATTER = "---\ntitle: The guide to everything that a new user needs\n# a comment\n---\n"
BODIES = [" ".join(SENTENCES[start : start + 3]) for start in range(0, 30, 3)]
GUIDE = FRONT_MATTER + "# Guide\n\n" + "\n\n".join(f"## Part {number}\n\n{body}" for number, body in enumerate(BODIES))


@pytest.fixture(scope="module")
def model(encoder_paths):
    return SentenceTransformer(encoder_paths["bert"], device="cpu")


@pytest.fixture(scope="module")
def chunker(model):
    return TextChunker(model)


@pytest.mark.parametrize(
    ("text", "expected_headings"),
    [
        ("# A\ntext\n```sh\n# comment\n```\n### B¶\n#tag", [(1, "A"), (3, "B")]),
        ("~~~~\nTop\n~~~~\n\nA\n===\n\ntext\n\nB\n~~~\nC\r\n===\r\n", [(1, "Top"), (2, "A"), (3, "B"), (2, "C")]),
        ("two lines\nof text\n---\n\n---\n\nRun:\n```\n# comment\n```", []),
        (FRONT_MATTER + "# A", [(1, "A")]),
    ],
)
def test_outline_finds_markdown_and_restructuredtext_headings(text, expected_headings):
    assert [(heading.level, heading.title) for heading in Outline(text).headings] == expected_headings


def test_get_heading_path_names_only_headings_that_enclose_the_whole_span():
    assert Outline(GUIDE).get_heading_path(0, GUIDE.index("## Part 1")) == "Guide > Part 0"
    assert Outline(GUIDE).get_heading_path(0, len(GUIDE)) == "Guide"


def test_compute_spans_starts_a_chunk_at_each_heading(chunker):
    chunks = [GUIDE[start:stop] for start, stop in chunker.compute_spans(GUIDE)]
    assert chunks[1:] == [f"## Part {number}\n\n{body}" for number, body in enumerate(BODIES)][1:]
    assert chunks[0] == f"{FRONT_MATTER}# Guide\n\n## Part 0\n\n{BODIES[0]}"


def test_compute_spans_leaves_out_long_front_matter(chunker):
    text = "---\n" + "tag: one of many\n" * 200 + "---\n" + BODIES[0]
    ((start, stop),) = chunker.compute_spans(text)
    assert text[start:stop].endswith(BODIES[0])


@settings(max_examples=20)
@given(st.lists(st.sampled_from([f"## Title\n\n{BODIES[1]}", " ".join(BODIES[:4]), f"{BODIES[2]}\n\nSee it."])))
def test_compute_spans_covers_the_text_without_stray_chunks(chunker, model, blocks):
    text = FRONT_MATTER + "\n\n".join(["# Guide", " ".join(BODIES[4:8]), *blocks, "## Last", "End."])
    is_covered = [character.isspace() for character in text]
    spans = chunker.compute_spans(text)
    assert all(first[0] < second[0] and first[1] < second[1] for first, second in pairwise(spans))
    for start, stop in spans:
        body_lines = [line for line in text[max(start, len(FRONT_MATTER)) : stop].splitlines() if line[:1] != "#"]
        assert len(" ".join(body_lines).split()) >= 6
        assert len(model.tokenizer.encode(text[start:stop])) <= 128
        is_covered[start:stop] = [True] * (stop - start)
    assert all(is_covered)


@pytest.fixture
def document_index(model, tmp_path):
    files = {"guides/a.md": GUIDE, "guides/old/b.rst": SENTENCES[40], "guides-2/c.md": SENTENCES[41], "[d].txt": "A."}
    for name, text in files.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_text(text)
    return index(model, tmp_path / "docs", tmp_path / "index")


def test_search_returns_passages_with_offsets_and_headings(document_index, model):
    query = f"## Part 4\n\n{BODIES[4]}"
    hits = document_index.search(query, 20, mode="vectors", passages=True)
    assert len(hits) == len(BODIES) + 3
    assert (hits[0]["passage"], hits[0]["heading"]) == (query, "Guide > Part 4")
    assert all(hit["text"][hit["start"] : hit["stop"]] == hit["passage"] for hit in hits)
    expected_scores = model.similarity(model.encode(query), model.encode([hit["passage"] for hit in hits]))[0]
    assert [hit["score"] for hit in hits] == pytest.approx(sorted(expected_scores.tolist(), reverse=True), abs=1e-5)
    assert [hit["id"] for hit in document_index.search(query, 5, where="path=guides/a.md", passages=True)] == [
        "guides/a.md"
    ] * 5


def test_main_search_prints_passages(document_index, capsys):
    command = ["search", str(document_index.directory), BODIES[4], "--mode", "keywords", "--passages"]
    assert main([*command, "--json"]) == 0
    hit = json.loads(capsys.readouterr().out)[0]
    assert main(command) == 0
    expected = f"guides/a.md [{hit['start']}:{hit['stop']}]  Guide > Part 4\n    ## Part 4\n\n    {BODIES[4]}\n"
    assert expected in capsys.readouterr().out


def test_search_filters_by_path(document_index):
    document_index.remove(["guides/a.md"])
    document_index.add(["New."], ["guides/a.md"])
    for condition, expected_ids in {
        "path=guides": ["guides/a.md", "guides/old/b.rst"],
        "path=./guides/old/": ["guides/old/b.rst"],
        "path=*.md": ["guides-2/c.md", "guides/a.md"],
        "path!=guides*": ["[d].txt"],
        "path=[d].txt": ["[d].txt"],
    }.items():
        assert sorted(hit["id"] for hit in document_index.search("a", where=condition)) == expected_ids
    with pytest.raises(SimCSEError, match="only = and !="):
        document_index.search("a", where="path>1")


def test_update_keeps_the_document_of_an_unreadable_file(document_index, model, tmp_path):
    assert Index(tmp_path / "absent", model).list_ids() == []
    (tmp_path / "docs/guides/a.md").write_bytes(b"\0")
    (tmp_path / "docs/[d].txt").unlink()
    document_index.add_source(tmp_path / "docs", update=True)
    assert document_index.last_changes.kept_missing_ids == ["guides/a.md"]
    assert document_index.list_ids() == ["guides-2/c.md", "guides/a.md", "guides/old/b.rst"]
    document_index.add_source(tmp_path / "docs", update=True, remove_missing=True)
    assert document_index.last_changes.removed_ids == ["guides/a.md"]


def test_index_searches_both_question_and_answer(model, tmp_path):
    rows = [f'"{SENTENCES[number]}","{SENTENCES[number + 50]}",How do I do task {number}?' for number in range(5)]
    (tmp_path / "faq.csv").write_text("\n".join(["Other,Answer,Question", *rows]))
    (hit,) = index(model, tmp_path / "faq.csv", tmp_path / "index").search("task 3", 1, mode="keywords")
    assert hit["text"] == f"How do I do task 3? {SENTENCES[53]}"
