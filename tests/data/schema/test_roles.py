"""Column inference on exports of ticket systems, email clients, surveys and spreadsheets."""

import logging
import re
from pathlib import Path

import pytest

from simcse_st.data.readers import (
    has_class_labels,
    read_documents,
    read_labeled_pairs,
    read_labeled_texts,
    read_pairs,
    read_scored_pairs,
    read_sentences,
)
from simcse_st.errors import SimCSEError

CASES_DIRECTORY = Path(__file__).parents[2] / "fixtures/cases"
BODIES = [
    "Where is my parcel?",
    "The invoice shows the wrong address.",
    "I was charged twice, please refund me.",
    "The app closes when I log in.",
    "Can I change the delivery date?",
]
PARAPHRASES = [
    "My delivery is late.",
    "The bill has an old address on it.",
    "You took the money two times.",
    "Signing in crashes the app.",
    "I want another delivery day.",
]
SUBJECTS = ["Late parcel", "Invoice", "Double charge", "Login crash", "Delivery date"]
LABELS = ["delivery", "billing", "billing", "login", "delivery"]
SUBJECTS_WITH_BODIES = [f"{subject} {body}" for subject, body in zip(SUBJECTS, BODIES, strict=True)]
PAIRS = [(body, paraphrase, "") for body, paraphrase in zip(BODIES, PARAPHRASES, strict=True)]


def get_row_tuples(rows):
    return [tuple(row.values()) for row in rows.table.to_list()]


BODY_ONLY_FILES = """api_nested.json api_reply.json attachments.csv comment.csv content_is_a_type.csv custid.csv
customer_id_only.csv details_above.csv few_labels.csv footer.csv footer_touching.csv forms.csv joined_exports.csv
mail_long_dates.csv nohead_id_date_text.csv nohead_label_text.tsv nohead_text_label.csv nohead_text_label.txt
nohead_values_like_names.csv padded_footer.csv pandas_unnamed.csv qualtrics.csv report.xlsx review_label.csv survey.csv
survey_answer.csv surveymonkey.csv two_labels.csv values_like_names.csv footer_two_cells.csv"""
SUBJECT_AND_BODY_FILES = """helpdesk.csv jira_comments.csv mail_rfc_dates.csv outlook.csv salesforce.csv servicenow.csv
tickets_de.csv zendesk.csv"""
EXPECTED_TEXTS = {
    **dict.fromkeys(BODY_ONLY_FILES.split(), BODIES),
    **dict.fromkeys(SUBJECT_AND_BODY_FILES.split(), SUBJECTS_WITH_BODIES),
    "data_row_as_header.csv": [
        *("My parcel is late.", "The box was damaged.", "Can I order the same again?"),
        *("The app closes at login.", "Thanks for the quick help."),
    ],
    "escape_header.csv": BODIES[:1],
    "ja_shift_jis.csv": ["荷物がまだ届きません。", "請求書の住所が違います。"],
    "jira.csv": [f"{summary} {BODIES[index]}" if index % 2 else summary for index, summary in enumerate(PARAPHRASES)],
    "mail_sent.csv": ["Late My parcel has not arrived.", "Invoice The address is wrong."],
    "multi_tab_in_body.tsv": ["Hello,\n\nmy order is late.\n\nThanks", "Order list:\nmug\t2\nplate\t4", "One\ntwo."],
    "onecol_zh.csv": ["我的包裹在哪里", "发票地址错误。", "请给我退款。", "无法登录！"],
    "polish_cp1250.txt": (CASES_DIRECTORY / "polish_cp1250.txt").read_text("cp1250").splitlines(),
    "ru_cp1251.csv": ["Где моя посылка?", "В счёте неверный адрес."],
    "x000d.xlsx": ["Hello\nmy order is late.", BODIES[0]],
    "zht_big5.csv": [line[2:] for line in (CASES_DIRECTORY / "zht_big5.csv").read_text("big5").splitlines()[1:]],
}


@pytest.mark.parametrize("name", EXPECTED_TEXTS)
def test_readers_infer_text_columns(name):
    assert read_sentences(CASES_DIRECTORY / name).table["text"][:] == EXPECTED_TEXTS[name]
    assert read_documents(CASES_DIRECTORY / name).table["text"][:] == EXPECTED_TEXTS[name]


# The file name, a fragment of the error message, the `columns` that resolve the error, and the expected texts.
AMBIGUOUS_CASES = [
    ("forms_two_questions.csv", "'What did you like?' ('My delivery is late.'), 'Comments'", ["comments"], BODIES),
    ("legend_sheet.xlsx", "'S0' (6 rows), 'S1' (3 rows)", ["sheet:S0"], BODIES),
    ("months.xlsx", "'S0' (3 rows), 'S1' (3 rows)", ["sheet:S1"], BODIES[2:]),
    ("no_text.csv", "'Assignee' ('Ann Lee')", ["Status"], ["Open", "Closed", "Pending", "New"]),
    ("one_word_first.csv", "'Refund'", ["1"], (CASES_DIRECTORY / "one_word_first.csv").read_text().splitlines()),
    (
        "one_word_first.csv",
        "'Refund'",
        ["Refund"],
        (CASES_DIRECTORY / "one_word_first.csv").read_text().splitlines()[1:],
    ),
    ("onecol_zh_commas.csv", "['你好', '我的包裹在哪里']", ["1"], ["你好", "发票错了", "不满意"]),
    ("sparse_description.csv", "'Task' ('Where is my parcel?')", ["Task"], BODIES),
    ("survey_ratings.csv", "'Response' ('1')", ["Question"], ["How was our service?"]),
    ("two_tables.xlsx", "'Agents' (2 rows), 'Inbox' (6 rows)", ["sheet:Inbox", "Wording"], BODIES),
    ("two_texts.csv", "'Fix' ('My delivery is late.')", ["Problem"], BODIES),
]


@pytest.mark.parametrize(("name", "message_fragment", "columns", "expected_texts"), AMBIGUOUS_CASES)
def test_read_sentences_requires_columns_for_ambiguous_table(name, message_fragment, columns, expected_texts):
    with pytest.raises(SimCSEError, match=f"{re.escape(message_fragment)}.*--dev-columns"):
        read_sentences(CASES_DIRECTORY / name, flag="--dev-columns")
    assert read_sentences(CASES_DIRECTORY / name, columns=columns).table["text"][:] == expected_texts


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mixed_pl.txt", "line 2: .*not utf-8.*--encoding"),
        ("mixed_quotes.txt", "line 1: .*not utf-8"),
        ("details_touching.csv", "row 2 is a header candidate"),
        ("details_unknown_header.csv", "row 3 is a header candidate"),
        ("api_two_lists.json", "several lists of records.*tickets.*replies"),
        ("repeated_id.csv", "the values of 'id' repeat.*--columns"),
    ],
)
def test_read_documents_rejects_invalid_export(name, message):
    with pytest.raises(SimCSEError, match=message):
        read_documents(CASES_DIRECTORY / name)


@pytest.mark.parametrize(
    ("name", "expected_first_id"),
    [
        ("custid.csv", "T-0"),
        ("zendesk.csv", "100"),
        ("jira.csv", "1000"),
        ("servicenow.csv", "INC0010000"),
        ("salesforce.csv", "00001020"),
        ("mail_rfc_dates.csv", "<0.77@example.com>"),
        ("report.xlsx", "T-0"),
        ("qualtrics.csv", "R_0aB"),
        ("customer_id_only.csv", None),
        ("mail_sent.csv", None),
    ],
)
def test_read_documents_selects_column_that_identifies_record(name, expected_first_id):
    rows = read_documents(CASES_DIRECTORY / name)
    assert rows.has_ids == (expected_first_id is not None)
    assert rows.table[0]["id"] == (expected_first_id or "1")


@pytest.mark.parametrize(
    ("name", "expected_skipped"),
    [
        ("footer.csv", {"below the table": 1, "blank": 1}),
        ("salesforce.csv", {"below the table": 3, "blank": 2}),
        ("padded_footer.csv", {"above the table": 1, "below the table": 2}),
        ("qualtrics.csv", {"above the table": 2}),
        ("report.xlsx", {"above the table": 1, "below the table": 1, "on other sheets": 1, "blank": 1}),
    ],
)
def test_read_sentences_counts_title_and_footer_rows(name, expected_skipped):
    assert read_sentences(CASES_DIRECTORY / name).info.skipped == expected_skipped


LABELED_TEXT_FILES = """helpdesk.csv jira_comments.csv nohead_label_text.tsv nohead_text_label.csv nohead_text_label.txt
padded_footer.csv servicenow.csv tickets_de.csv zendesk.csv"""


@pytest.mark.parametrize("name", LABELED_TEXT_FILES.split())
def test_read_labeled_texts_infers_text_and_label_columns(name):
    assert has_class_labels(CASES_DIRECTORY / name)
    assert get_row_tuples(read_labeled_texts(CASES_DIRECTORY / name)) == list(
        zip(EXPECTED_TEXTS[name], LABELS, strict=True)
    )


def test_status_column_is_label_only_if_requested(tmp_path):
    lines = [
        f"T-{index},{text.replace(',', '')},{'Open' if index % 2 else 'Closed'}" for index, text in enumerate(BODIES)
    ]
    path = tmp_path / "a.csv"
    path.write_text("\n".join(["Ticket ID,Description,Status", *lines]))
    assert not has_class_labels(path)
    assert has_class_labels(path, columns=["Description", "Status"])
    with pytest.raises(SimCSEError, match="--columns TEXT LABEL"):
        read_labeled_texts(path)


def test_read_labeled_texts_handles_sparse_numeric_and_ambiguous_labels():
    rows = read_labeled_texts(CASES_DIRECTORY / "few_labels.csv")
    assert rows.table["label"][:] == LABELS[:2]
    assert rows.info.skipped == {"without a label": 3}
    assert rows.info.kind == "labelled"
    assert read_labeled_texts(CASES_DIRECTORY / "review_label.csv").table["label"][:] == list("01010")
    assert has_class_labels(CASES_DIRECTORY / "two_labels.csv")
    with pytest.raises(SimCSEError, match=r"'Category' .*'Queue' .*--columns TEXT LABEL"):
        read_labeled_texts(CASES_DIRECTORY / "two_labels.csv")
    assert has_class_labels(CASES_DIRECTORY / "two_labels.csv", columns=["text", "Category"])
    assert (
        read_labeled_texts(CASES_DIRECTORY / "two_labels.csv", columns=["text", "Category"]).table["label"][:] == LABELS
    )
    with pytest.raises(SimCSEError, match="at least two classes"):
        read_labeled_texts(CASES_DIRECTORY / "zendesk.csv", columns=["Description", "Status"])


@pytest.mark.parametrize("name", ["pairs_nohead_id.tsv", "pairs_nohead_number.csv", "pairs_with_details.csv"])
def test_read_pairs_ignores_id_and_metadata_columns(name):
    assert get_row_tuples(read_pairs(CASES_DIRECTORY / name)) == PAIRS
    assert not has_class_labels(CASES_DIRECTORY / name)


LABELED_PAIR_FILES = """graded_pairs.csv pairs_marked.csv pairs_nohead_flag.tsv pairs_rated.csv pairs_true_false.csv
pairs_out_of_five.csv pairs_verdict.csv pairs_yesno.csv"""


@pytest.mark.parametrize("name", [*LABELED_PAIR_FILES.split(), "pairs_of_files.csv", "nohead_text_label.csv"])
def test_read_pairs_rejects_table_with_possible_nonmatching_pairs(name):
    with pytest.raises(SimCSEError, match=r"its columns are .*--columns ANCHOR POSITIVE"):
        read_pairs(CASES_DIRECTORY / name)
    assert has_class_labels(CASES_DIRECTORY / name) == (name == "nohead_text_label.csv")


def test_read_pairs_filters_by_requested_binary_label():
    for name in "pairs_yesno.csv", "pairs_true_false.csv":
        rows = read_pairs(CASES_DIRECTORY / name, columns=["1", "2", "3"])
        assert get_row_tuples(rows) == PAIRS[1::2]
        assert rows.info.skipped == {"not matching": 3}
    assert read_scored_pairs(CASES_DIRECTORY / "pairs_yesno.csv").table["score"][:] == [0, 1, 0, 1, 0]


def test_role_suffix_selects_scores_or_nli_labels():
    path = CASES_DIRECTORY / "graded_pairs.csv"
    text_columns = ["query", "document"]
    for reader in read_pairs, read_labeled_pairs:
        with pytest.raises(SimCSEError, match=r"NAME:score .* NAME:nli"):
            reader(path, columns=[*text_columns, "label"])
    expected_texts = ["Click Forgot password.", "Track your parcel here."]
    assert read_pairs(path, columns=[*text_columns, "label:score"]).table["positive"][:] == expected_texts
    assert read_pairs(path, columns=[*text_columns, "label:nli"]).table["negative"][:] == expected_texts


def test_read_pairs_parses_lists_serialized_by_numpy():
    assert read_pairs(CASES_DIRECTORY / "numpy_lists.csv").table["negative"][:] == [
        "Rain is due.",
        "The vote was postponed.",
    ]
    assert get_row_tuples(read_pairs(CASES_DIRECTORY / "numpy_long_lists.csv")) == [
        ("A dog runs.", "A dog moves.", "It's raining.")
    ]


def test_read_scored_pairs_skips_pairs_without_score():
    rows = read_scored_pairs(CASES_DIRECTORY / "unscored_rows.tsv")
    assert rows.table["score"][:] == [0.9, 0.1]
    assert rows.info.skipped == {"without a score": 1}


def test_read_sentences_warns_only_for_hard_wrapped_lines(caplog):
    read_sentences(Path(__file__).parents[3] / "simcse_st/data/sample/sentences.txt")
    assert "wrapped" not in caplog.text
    read_sentences(CASES_DIRECTORY / "wrapped.txt")
    assert "hard-wrapped" in caplog.text


def test_messages_escape_control_characters(caplog):
    with caplog.at_level(logging.INFO):
        read_sentences(CASES_DIRECTORY / "escape_header.csv")
    with pytest.raises(SimCSEError) as error_info:
        read_pairs(CASES_DIRECTORY / "escape_header.csv")
    for message in caplog.messages[0], str(error_info.value):
        assert message.isprintable()
        assert r"te\x1b[31mxt" in message


def test_read_documents_returns_keep_columns_as_strings():
    rows = read_documents(CASES_DIRECTORY / "report.xlsx", keep=["opened"])
    assert rows.table[0] == {"id": "T-0", "text": BODIES[0], "keep:opened": "2024-01-01T09:30:00"}
    with pytest.raises(SimCSEError, match="'Closed'"):
        read_documents(CASES_DIRECTORY / "report.xlsx", keep=["Closed"])
