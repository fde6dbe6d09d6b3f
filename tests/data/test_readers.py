"""The readers on the layouts of common sentence embedding datasets."""

import io
import json
import logging
import pickle
import tempfile
from datetime import date

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from simcse_st.data import sources
from simcse_st.data.readers import (
    has_class_labels,
    read_documents,
    read_labeled_pairs,
    read_labeled_texts,
    read_pairs,
    read_scored_pairs,
    read_sentences,
    read_tower_pairs,
)
from simcse_st.data.schema.cells import scale_to_unit_interval
from simcse_st.errors import SimCSEError

SNLI_CONTENT = (
    "gold_label\tsentence1_binary_parse\tsentence1\tsentence2\tlabel1\n"
    "neutral\t( x )\tA man runs.\tHe is late.\tneutral\n"
    "entailment\t( x )\tA man runs.\tSomeone moves.\tentailment\n"
    "contradiction\t( x )\ta man runs\tHe sleeps.\tcontradiction\n"
    '-\t( x )\t"Nobody agrees.\tNot at all.\tneutral\n'
    "entailment\t( x )\tA dog barks.\tIt is loud.\tentailment\n"
)
SICK_CONTENT = (
    "pair_ID\tsentence_A\tsentence_B\trelatedness_score\tentailment_judgment\n"
    "1\tKids play\tChildren play\t4.5\tENTAILMENT\n"
    "2\tKids play\tNobody plays\t3\tCONTRADICTION\n"
)


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        if not isinstance(content, str):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write_content


def get_row_tuples(rows):
    return [tuple(row.values()) for row in rows.table.to_list()]


def test_read_sentences_deduplicates_in_order_and_logs_skip_counts(write_file, caplog):
    with caplog.at_level(logging.INFO):
        rows = read_sentences(write_file("a.txt", "text\nNA\n\n007\n null \nNA\n"))
    assert rows.table["text"][:] == ["text", "NA", "007", "null"]
    assert rows.info.model_dump(exclude={"sha256"}, exclude_none=True) == {
        "name": "a.txt",
        "origin": "file",
        "kind": "sentences",
        "records": 6,
        "rows": 4,
        "skipped": {"blank": 1, "repeated": 1},
    }
    assert caplog.messages == ["a.txt: 4 rows from 6 records; skipped 1 blank, 1 repeated"]


def test_readers_parse_original_snli_format(write_file):
    path = write_file("snli_1.0_train.txt", SNLI_CONTENT)
    pairs = read_pairs(path)
    assert get_row_tuples(pairs) == [
        ("A man runs.", "Someone moves.", "He sleeps."),
        ("A dog barks.", "It is loud.", ""),
    ]
    assert pairs.info.kind == "nli"
    assert pairs.info.skipped == {"not entailment": 2, "without consensus": 1}
    assert read_labeled_pairs(path).table["label"][:] == [1, 0, 2, 0]
    assert read_sentences(path).table["text"][:] == [
        *("A man runs.", "He is late.", "Someone moves.", "a man runs", "He sleeps."),
        *("A dog barks.", "It is loud."),
    ]
    with pytest.raises(SimCSEError, match="NLI labels, but no column of similarity scores"):
        read_scored_pairs(path)


def test_readers_parse_sick_scores_and_nli_labels(write_file):
    path = write_file("SICK_train.txt", SICK_CONTENT)
    assert read_scored_pairs(path).table["score"][:] == [0.9, 0.6]
    assert read_labeled_pairs(path).table["label"][:] == [0.9, 0.6]
    assert get_row_tuples(read_pairs(path)) == [("Kids play", "Children play", "Nobody plays")]
    labeled_pairs = read_labeled_pairs(path, columns=["sentence_A", "sentence_B", "entailment_judgment"])
    assert labeled_pairs.info.kind == "nli"
    assert labeled_pairs.table["label"][:] == [0, 2]


@pytest.mark.parametrize(
    "content",
    [
        'main-news\tMSRpar\t2012train\t0001\t5.000\t"It is, he said.\tSo "it" is.\n'
        'main-forum\tdeft-forum\t2014\t0002\t1.000\tA 5" nail\t"Two"\tsource-a\tsource-b\n',
        "index\tgenre\tsentence1\tsentence2\tscore\n"
        '0\tnews\t"It is, he said.\tSo "it" is.\t5.000\n1\tforum\tA 5" nail\t"Two"\t1.000\n',
        '"""It is, he said.","So ""it"" is.",5.0\n"A 5"" nail","""Two""",1.0\n',
        '5\t"It is, he said.\tSo "it" is.\n1\tA 5" nail\t"Two"\n',
    ],
    ids=["original", "glue", "headerless", "score first"],
)
def test_read_scored_pairs_parses_sts_benchmark_layouts(write_file, content):
    path = write_file("sts-train.csv", content)
    assert get_row_tuples(read_scored_pairs(path)) == [
        ('"It is, he said.', 'So "it" is.', 1.0),
        ('A 5" nail', '"Two"', 0.2),
    ]
    assert read_sentences(path).info.rows == 4
    with pytest.raises(SimCSEError, match="sbert recipe"):
        read_pairs(path)


def test_read_scored_pairs_keeps_duplicates_and_read_labeled_pairs_drops_them(write_file):
    path = write_file("a.csv", "sentence1,sentence2,score\na,b,1\na,b,1\nc,d,0.8\n")
    assert read_scored_pairs(path).table["score"][:] == [1.0, 1.0, 0.8]
    assert get_row_tuples(read_labeled_pairs(path)) == [("a", "b", 1.0), ("c", "d", 0.8)]


@pytest.mark.parametrize(
    ("score", "message"),
    [("2", "every score is 2"), ("high", "line 3: .*'high'"), ("NaN", "line 3: .* not a finite")],
)
def test_read_scored_pairs_rejects_constant_or_invalid_scores(write_file, score, message):
    with pytest.raises(SimCSEError, match=message):
        read_scored_pairs(write_file("a.csv", f"sentence1,sentence2,score\na,b,2\nc,d,{score}\n"))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([0, 0.8], [0, 0.8]), ([1, 4], [0.2, 0.8]), ([-1, 0, 1], [0, 0.5, 1]), ([20, 100], [0, 1]), ([], [])],
)
def test_scale_to_unit_interval_selects_scale_from_range(scores, expected):
    assert scale_to_unit_interval(scores).tolist() == expected


@pytest.mark.parametrize(
    ("header", "labels", "kind"),
    [
        ("premise,hypothesis", [0, 1], "nli"),
        ("sentence1,sentence2", [0, 1], "scored"),
        ("sentence1,sentence2", [0, 2, 4], "scored"),
    ],
)
def test_read_labeled_pairs_infers_kind_of_numeric_labels(write_file, header, labels, kind):
    lines = [f"a{index},b,{label}\n" for index, label in enumerate(labels)]
    assert read_labeled_pairs(write_file("a.csv", f"{header},label\n" + "".join(lines))).info.kind == kind


def test_read_pairs_does_not_parse_match_column_as_nli_label(write_file):
    path = write_file("a.csv", "premise,hypothesis,match\na,b,0\nc,d,1\n")
    with pytest.raises(SimCSEError, match="may contain negative pairs"):
        read_pairs(path)
    assert get_row_tuples(read_pairs(path, columns=["1", "2", "3"])) == [("c", "d", "")]


def test_read_labeled_pairs_detects_ambiguous_label_after_head_rows(write_file):
    path = write_file(
        "a.csv", "sentence1,sentence2,label\n" + "".join(f"a{index},b,{index // 300 * 2}\n" for index in range(301))
    )
    with pytest.raises(SimCSEError, match="NAME:nli"):
        read_labeled_pairs(path)
    assert read_labeled_pairs(path, columns=["1", "2", "label:nli"]).info.kind == "nli"


def test_read_pairs_ignores_extra_column_only_if_constant(write_file):
    content = "anchor,positive,Remarks\n" + "".join(f"a{index},b,checked\n" for index in range(300))
    assert read_pairs(write_file("a.csv", content)).info.rows == 300
    with pytest.raises(SimCSEError, match="'Remarks' has labels"):
        read_pairs(write_file("a.csv", content + "c,d,wrong\n"))


def test_read_pairs_rejects_unknown_labels_unless_columns_are_given(write_file):
    path = write_file("a.csv", "sentence1,sentence2,label\na,b,same\nc,d,different\n")
    with pytest.raises(SimCSEError, match="labels such as 'same'"):
        read_pairs(path)
    assert read_pairs(path, columns=["sentence1", "sentence2"]).info.rows == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sent0,sent1,hard_neg\nc,d,\na,b,x\n"),
        ("a.csv", "Negative,note,POSITIVE,Anchor\n,1,d,c\nx,2,b,a\n"),
        ("a.csv", "anchor,positive,negative\nc,d\na,b,x\n"),
        ("a.csv", "anchor,positive,negatives\nc,d,[]\na,b,\"['x', 'y']\"\n"),
        ("a.jsonl", [{"anchor": "c", "positive": "d"}, {"anchor": "a", "positive": "b", "negative": "x"}]),
        ("a.jsonl", [{"query": "c", "pos": ["d"], "neg": []}, {"query": "a", "pos": ["b"], "neg": ["x"]}]),
    ],
)
def test_read_pairs_parses_triplet_layouts(write_file, name, content):
    assert get_row_tuples(read_pairs(write_file(name, content))) == [("c", "d", ""), ("a", "b", "x")]


def test_read_pairs_uses_first_negative_and_read_sentences_uses_all(write_file):
    path = write_file("a.jsonl", [{"anchor": "a", "positive": "b", "negative": ["x", "y", "z"]}])
    assert read_pairs(path).info.skipped == {"negatives after the first": 2}
    assert read_sentences(path).table["text"][:] == ["a", "b", "x", "y", "z"]


def test_read_pairs_logs_count_and_line_of_incomplete_pairs(write_file, caplog):
    with caplog.at_level(logging.INFO):
        assert get_row_tuples(read_pairs(write_file("a.csv", "anchor,positive\na,b\nc,\n"))) == [("a", "b", "")]
    assert "1 incomplete (first at line 3)" in caplog.text


def test_readers_list_ambiguous_columns_and_accept_explicit_columns(write_file):
    path = write_file("a.csv", "Caller,Complaint\nAnn Lee,It broke.\nBo Wu,It is late.\n")
    with pytest.raises(SimCSEError, match=r"'Caller' \('Ann Lee'\), 'Complaint' .*: use --dev-columns"):
        read_sentences(path, flag="--dev-columns")
    with pytest.raises(SimCSEError, match=r"no column 'Issue'.*; its columns are 'Caller'"):
        read_sentences(path, columns=["Issue"])
    assert read_sentences(path, columns=["complaint"]).table["text"][:] == ["It broke.", "It is late."]
    assert get_row_tuples(read_pairs(path, columns=["2", "1"]))[0] == ("It broke.", "Ann Lee", "")


def test_read_sentences_draws_seeded_sample_before_filtering(write_file):
    path = write_file("a.txt", "".join(f"line {index}\n\n" for index in range(1000)))
    sample = read_sentences(path, records=200, seed=1)
    assert sample.info == read_sentences(path, records=200, seed=1).info
    assert sample.info.sha256 != read_sentences(path, records=200, seed=2).info.sha256
    assert sample.info.records == 2000
    assert sample.info.sampled == 200
    assert sample.info.rows + sample.info.skipped["blank"] == 200
    line_indices = [int(text.split()[1]) for text in sample.table["text"]]
    assert 400 < sum(line_indices) / sample.info.rows < 600
    assert read_sentences(path, records=5000).info == read_sentences(path).info


def test_content_hash_depends_only_on_returned_rows(write_file):
    lines = [f"line {index}\n" for index in range(2500)]
    expected_hash = read_sentences(write_file("a.txt", "".join(lines))).info.sha256
    assert read_sentences(write_file("b.txt", "".join(line * 2 for line in lines))).info.sha256 == expected_hash
    assert (
        read_sentences(write_file("c.txt", "ab\nc")).info.sha256
        != read_sentences(write_file("d.txt", "a\nbc")).info.sha256
    )


def test_read_sentences_memory_maps_rows_without_leaving_files(write_file, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    path = write_file("a.txt", "".join(f"{index} {'word ' * 100}\n" for index in [*range(2000), 0]))
    initial_bytes = pa.total_allocated_bytes()
    table = read_sentences(path).table
    assert pa.total_allocated_bytes() - initial_bytes < 100_000
    assert list((tmp_path / "temporary").iterdir()) == []
    assert pickle.loads(pickle.dumps(table))[1999] == table[1999]


def test_read_sentences_sets_bundled_origin_in_sample_directory(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SAMPLE_DIRECTORY", tmp_path.resolve())
    assert read_sentences(write_file("a.txt", "One.")).info.origin == "bundled"


def test_read_documents_uses_record_numbers_without_id_column(write_file):
    for path in write_file("a.txt", "b\n\na\nb\n"), write_file("a.csv", "text,n\nb,1\n,2\na,3\nb,4\n"):
        rows = read_documents(path)
        assert get_row_tuples(rows) == [("1", "b"), ("3", "a"), ("4", "b")]
        assert rows.has_ids is False
        assert rows.info.skipped == {"blank": 1}


def test_read_documents_parses_beir_corpus(write_file):
    path = write_file("a.jsonl", [{"_id": "007", "title": "Cells", "text": "They split."}, {"_id": 8, "text": "No."}])
    rows = read_documents(path)
    assert rows.has_ids is True
    assert get_row_tuples(rows) == [("007", "Cells They split."), ("8", "No.")]
    assert get_row_tuples(read_documents(path, columns=["_id", "text"])) == [("007", "They split."), ("8", "No.")]
    with pytest.raises(SimCSEError, match="line 2: the id is missing"):
        read_documents(write_file("b.csv", "id,text\n,Hello.\n"))


def test_content_hash_and_sample_match_stored_runs(write_file):
    path = write_file(
        "a.csv", "anchor,positive\n" + "".join(f"Déjà {index % 700},vu {index % 350}\n\n" for index in range(900))
    )
    assert read_pairs(path).info.sha256[:16] == "fba9243276b4b963"
    assert read_sentences(path, records=50, seed=7).info.sha256[:16] == "c2b014dd27d4eb73"


def test_read_labeled_texts_merges_case_and_unicode_variants(write_file):
    path = write_file("a.csv", "text,label\na,Billing\nb,billing.\nc,Café\nd,Cafe\u0301\na,BILLING\ne,\n")
    rows = read_labeled_texts(path)
    assert get_row_tuples(rows) == [("a", "Billing"), ("b", "Billing"), ("c", "Café"), ("d", "Café")]
    assert rows.info.skipped == {"without a label": 1, "repeated": 1}


@pytest.mark.parametrize(
    ("header", "columns", "expected"),
    [
        ("premise,hypothesis,label", [], False),
        ("one,other,label", [], False),
        ("Subject,Body,label", [], True),
        ("Description,Resolution,Category", [], True),
        ("one,other,label", ["one", "other"], False),
        ("one,other,Assignee", ["one", "Assignee"], True),
    ],
)
def test_has_class_labels_distinguishes_labeled_texts_from_pairs(write_file, header, columns, expected):
    path = write_file(
        "a.csv", f"{header}\n" + "".join(f"It is {index}.,So it is {index}.,{index % 2}\n" for index in range(6))
    )
    assert has_class_labels(path, columns=columns) == expected


def test_readers_load_text_files_from_directory(write_file, tmp_path):
    for directory in "notes", ".git":
        (tmp_path / directory).mkdir()
    for name in ".git/a.txt", ".draft.md", "a.csv":
        write_file(name, "Left out.")
    write_file("notes/b.MD", "One.\r\nTwo.\n")
    write_file("a.txt", "Three.")
    rows = read_documents(tmp_path)
    assert rows.has_ids is True
    assert get_row_tuples(rows) == [("a.txt", "Three."), ("notes/b.MD", "One.\nTwo.")]
    assert read_sentences(tmp_path).table["text"][:] == ["Three.", "One.", "Two."]
    write_file("long.txt", "Four.\n" * 200_000)
    assert read_documents(tmp_path).unreadable_ids == ["long.txt"]


def test_read_documents_formats_parquet_dates_and_numbers_as_strings(tmp_path):
    pq.write_table(
        pa.table({"text": ["a"], "Day": [date(2024, 1, 5)], "n": [3.0], "x": [None]}), tmp_path / "a.parquet"
    )
    assert get_row_tuples(read_documents(tmp_path / "a.parquet", keep=["day", "n", "x"])) == [
        ("1", "a", "2024-01-05", "3", "")
    ]


def create_png(color):
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (4, 4), color).save(buffer, "png")
    return buffer.getvalue()


def test_read_tower_pairs_validates_and_hashes_image_directory(write_file, tmp_path):
    write_file("metadata.csv", "file_name,text\nred.png,a red square\nblue.png,a blue square\n")
    (tmp_path / "red.png").write_bytes(create_png("red"))
    with pytest.raises(SimCSEError, match=r"line 3: the image blue\.png is missing"):
        read_tower_pairs(tmp_path)
    (tmp_path / "blue.png").write_bytes(create_png("blue")[:45])
    with pytest.raises(SimCSEError, match=r"line 3: cannot read the image .*blue\.png"):
        read_tower_pairs(tmp_path)
    (tmp_path / "blue.png").write_bytes(create_png("blue"))
    rows = read_tower_pairs(tmp_path)
    assert rows.info.kind == "captions"
    assert rows.table.column_names == ["left", "right"]
    assert rows.table[1]["left"].getpixel((0, 0)) == (0, 0, 255)
    assert rows.table[1]["right"] == "a blue square"
    (tmp_path / "blue.png").write_bytes(create_png("navy"))
    assert read_tower_pairs(tmp_path / "metadata.csv").info.sha256 != rows.info.sha256


def test_read_tower_pairs_repeats_embedded_image_for_each_caption(tmp_path):
    table = pa.table({"jpg": [{"bytes": create_png("red"), "path": "x.png"}], "caption": [["red", "a square"]]})
    pq.write_table(table, tmp_path / "a.parquet")
    rows = read_tower_pairs(tmp_path / "a.parquet").table
    assert rows["right"][:] == ["red", "a square"]
    assert rows[1]["left"].getpixel((0, 0)) == (255, 0, 0)


def test_read_tower_pairs_parses_texts_and_vectors(write_file):
    assert get_row_tuples(read_tower_pairs(write_file("a.csv", "en,de\nGood day.,Guten Tag.\n"))) == [
        ("Good day.", "Guten Tag.")
    ]
    rows = read_tower_pairs(write_file("a.jsonl", [{"x": [-1, 0.5], "y": "a"}, {"x": [-2, 0.5], "y": "a"}]))
    assert rows.info.kind == "pairs"
    assert get_row_tuples(rows) == [([-1.0, 0.5], "a"), ([-2.0, 0.5], "a")]
    assert rows.table.features["left"].feature.dtype == "float32"


@pytest.mark.parametrize(
    ("vector", "message"),
    [([1], "has 1 numbers but the first has 2"), ([1, float("nan")], "NaN"), ([1, "2"], "list of numbers")],
)
def test_read_tower_pairs_reports_line_of_invalid_vector(write_file, vector, message):
    with pytest.raises(SimCSEError, match=f"line 2: .*{message}"):
        read_tower_pairs(write_file("a.jsonl", [{"left": [1, 2], "right": [3]}, {"left": vector, "right": [4]}]))
