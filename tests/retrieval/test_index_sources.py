"""An index mirrors its sources, records how to read them, and never reassigns an id."""

import csv
import errno
import itertools
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import apsw
import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents
from PIL import Image
from sentence_transformers import SentenceTransformer

from simcse_st import Index, SimCSEError, index, search
from simcse_st.cli.main import main
from simcse_st.retrieval.documents import convert_fields_to_columns
from simcse_st.retrieval.store import directory as index_directories
from simcse_st.retrieval.store import writer as writer_module

CASES_DIRECTORY = Path(__file__).parents[1] / "fixtures/cases"
STORED_DIRECTORY = Path(__file__).parents[1] / "fixtures/stored"
MODEL_DIRECTORY = STORED_DIRECTORY / "version-1/run/model"
LONG_TEXTS = [" ".join(SENTENCES[start : start + 20]) for start in range(0, 80, 20)]


@pytest.fixture(scope="module")
def model():
    return SentenceTransformer(str(MODEL_DIRECTORY), device="cpu")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ticket_index(model):
    return Index("index", model)


def write_table(name, rows, header=("id", "text"), encoding="utf-8"):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([header, *rows])
    return name


def write_directory(name, texts):
    shutil.rmtree(name, ignore_errors=True)
    for file_name, text in texts.items():
        Path(name, file_name).parent.mkdir(parents=True, exist_ok=True)
        Path(name, file_name).write_text(text)
    return name


def make_rows(numbers):
    return [(f"T-{number}", SENTENCES[number]) for number in numbers]


def make_files(numbers):
    return {f"{number}.md": SENTENCES[number] for number in numbers}


def get_hits(search_index):
    return {hit["id"]: hit for hit in search_index.search("Where is the train?", 1000, mode="vectors")}


def get_texts(search_index):
    return {name: hit["text"] for name, hit in get_hits(search_index).items()}


def assert_rejected(search_index, source, message, **options):
    original_files = read_directory_contents(search_index.directory)
    with pytest.raises(SimCSEError, match=message):
        search_index.add_source(source, **options)
    assert read_directory_contents(search_index.directory) == original_files


def assert_same_documents(actual, expected):
    expected_hits = get_hits(expected)
    for hit in expected_hits.values():
        hit["score"] = pytest.approx(hit["score"], abs=1e-4)
    assert get_hits(actual) == expected_hits


@pytest.mark.parametrize("second_name", ["tickets.csv", "export-2.csv"])
def test_main_index_update_erases_text_and_reports_changes(second_name, capsys):
    shutil.copy(CASES_DIRECTORY / "update_v1.csv", "tickets.csv")
    assert main(["index", str(MODEL_DIRECTORY), "tickets.csv", "--out", "index", "--keep", "Status"]) == 0
    shutil.copy(CASES_DIRECTORY / "update_v2.csv", second_name)
    update = ["index", str(MODEL_DIRECTORY), second_name, "--out", "index", "--update"]
    assert main(update) == 1
    assert "add --remove-missing to remove them, or --keep-missing" in capsys.readouterr().err
    assert main([*update, "--keep-missing"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Added 0",
        "Changed 0",
        "Removed 1: T-2",
        "Kept, though missing from the source or unreadable, 1: T-3",
        "index holds 2 entries",
    ]
    assert b"DE8937" not in b"".join(read_directory_contents(Path("index")).values())
    assert main([*update, "--remove-missing"]) == 0
    assert "Removed 1: T-3" in capsys.readouterr().out


def mutate_records(records, rng, make_id):
    """Apply random edits, erasures, renames, deletions, copies and additions to {id: (text, status)}."""
    for _ in range(rng.randint(1, 3)):
        name = rng.choice(list(records))
        text, status = records[name]
        operation = rng.choice(["edit", "field", "erase", "rename", "delete", "copy", "add", "swap", "purge"])
        if operation == "edit":
            records[name] = (" ".join(rng.sample(SENTENCES, rng.choice([1, 1, 12]))), status)
        elif operation == "field":
            records[name] = (text, rng.choice(["open", "closed", ""]))
        elif operation == "erase":
            records[name] = ("", status)
        elif operation in ("rename", "copy"):
            records[make_id()] = records.pop(name) if operation == "rename" else records[name]
        elif operation == "swap":
            other_name = rng.choice(list(records))
            records[name] = records[other_name]
            records[other_name] = (text, status)
        elif operation in ("delete", "purge"):
            for deleted_name in rng.sample(list(records), 1 if operation == "delete" else 2 * len(records) // 3):
                del records[deleted_name]
        if operation == "add" or sum(bool(text) for text, _ in records.values()) < 2:
            records.update({make_id(): (rng.choice(SENTENCES), "open") for _ in range(4)})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["table", "directory"])
def test_add_source_update_equals_a_fresh_build_or_changes_nothing(ticket_index, model, monkeypatch, kind, seed):
    monkeypatch.setattr(index_directories, "_COMPACTION_THRESHOLD", 10)  # so that compaction occurs
    rng = random.Random(seed)
    numbers = itertools.count()

    def make_id():
        return f"T-{next(numbers)}" if kind == "table" else f"{rng.choice(['', 'sub/'])}{next(numbers)}.md"

    def write_source(name):
        if kind == "directory":
            return write_directory(name, {file_name: text for file_name, (text, _) in records.items()})
        rows = [(row_id, *record) for row_id, record in records.items()]
        rows += rng.sample(rows, rng.choice([0, 0, 1]))
        rng.shuffle(rows)
        return write_table(name, rows, ("id", "text", "status"))

    records = {make_id(): (text, "open") for text in SENTENCES[:12]}
    options = {"columns": ["id", "text"], "keep": ["status"]} if kind == "table" else {}
    suffix = ".csv" if kind == "table" else ""
    source = write_source(f"source{suffix}")
    ticket_index.add_source(source, **options)
    rebuilt_index = Index("fresh", model)
    rejection_count = 0
    for step in range(8):
        previous_source = source
        previous_texts = get_texts(ticket_index)
        if rng.random() < 0.3:
            source = str(Path(source).rename(f"source-{step}{suffix}"))
        mutate_records(records, rng, make_id)
        write_source(source)
        original_files = read_directory_contents(ticket_index.directory)
        try:
            ticket_index.add_source(source, update=True)
        except SimCSEError:
            rejection_count += 1
            assert read_directory_contents(ticket_index.directory) == original_files
            ticket_index.add_source(source, update=True, remove_missing=True, previous_source=previous_source)
        expected = {name: text for name, (text, _) in records.items() if text}
        assert get_texts(ticket_index) == expected
        assert set(ticket_index.last_changes.added_ids) == expected.keys() - previous_texts.keys()
        assert set(ticket_index.last_changes.removed_ids) == previous_texts.keys() - expected.keys()
        shutil.rmtree(rebuilt_index.directory, ignore_errors=True)
        rebuilt_index.add_source(source, **options)
        assert_same_documents(ticket_index, rebuilt_index)
        stored_bytes = b"".join(read_directory_contents(ticket_index.directory).values())
        for text in previous_texts.values():
            assert text.encode() not in stored_bytes or any(text in live_text for live_text in expected.values())
    assert rejection_count < 8


def test_add_source_update_keeps_rows_of_other_sources(ticket_index):
    ticket_index.add_source(write_table("a.csv", make_rows(range(4))))
    ticket_index.add_source(write_table("b.csv", make_rows(range(4, 8))))
    ticket_index.add_source(write_directory("docs", make_files(range(8, 11))))
    ticket_index.add([SENTENCES[20]], ["T-20"])
    ticket_index.add_source(write_table("a.csv", make_rows([0])), update=True, remove_missing=True)
    ticket_index.add_source(write_directory("docs", make_files([8, 9])), update=True)
    assert get_texts(ticket_index) == dict(make_rows([0, 4, 5, 6, 7, 20])) | make_files([8, 9])


def test_add_source_update_rejects_ids_of_another_table(ticket_index):
    ticket_index.add_source(write_table("a.csv", make_rows(range(4))))
    unrelated_rows = [(f"T-{number}", SENTENCES[50 + number]) for number in range(4)]
    for rows in (unrelated_rows, [("T-0", ""), *make_rows([9])]):
        source = write_table("b.csv", rows)
        assert_rejected(ticket_index, source, r"'T-0' .*--previous-source \S*a.csv", update=True, remove_missing=True)
    assert_rejected(
        ticket_index, "b.csv", r"c.csv is not a recorded source .*a.csv", update=True, previous_source="c.csv"
    )
    ticket_index.add_source(
        write_table("b.csv", unrelated_rows[:1]), update=True, keep_missing=True, previous_source="a.csv"
    )
    assert get_texts(ticket_index) == dict(make_rows(range(4)) + unrelated_rows[:1])


def test_add_source_rejects_ids_that_are_stored_line_numbers(ticket_index):
    ticket_index.add(SENTENCES[:3])
    source = write_table("a.csv", zip("312", SENTENCES, strict=False))
    assert_rejected(ticket_index, source, "line number .* --overwrite", update=True, remove_missing=True)


def test_add_source_without_update_rejects_an_erased_text(ticket_index):
    ticket_index.add_source(write_table("a.csv", make_rows(range(2))))
    assert_rejected(ticket_index, write_table("a.csv", [("T-0", ""), *make_rows([1])]), "'T-0' is now blank.* --update")


def test_add_source_update_never_reuses_a_line_number(ticket_index):
    source = Path("lines.txt")
    source.write_text("\n".join(SENTENCES[:3]))
    ticket_index.add_source(source)
    source.write_text("\n".join(SENTENCES[:4]))
    ticket_index.add_source(source, update=True)
    assert get_texts(ticket_index) == dict(zip("1234", SENTENCES, strict=False))
    source.write_text("\n".join([SENTENCES[9], *SENTENCES[1:3]]))
    assert_rejected(ticket_index, source, "lacks 2 of 4", update=True)
    ticket_index.add_source(source, update=True, remove_missing=True)
    assert get_texts(ticket_index) == {"2": SENTENCES[1], "3": SENTENCES[2], "5": SENTENCES[9]}


def test_add_source_update_raises_if_most_of_a_directory_is_missing(ticket_index):
    ticket_index.add_source(write_directory("docs", make_files(range(5))))
    renamed_files = {f"old/{name}": text for name, text in make_files(range(5)).items()}
    ticket_index.add_source(write_directory("docs", renamed_files), update=True)
    assert get_texts(ticket_index) == renamed_files
    write_directory("docs", {"old/0.md": SENTENCES[0], "old/1.md": SENTENCES[1]})
    assert_rejected(ticket_index, "docs", "lacks 3 of 5 .* most of the directory", update=True)


def test_add_source_gives_two_directories_distinct_stable_ids(ticket_index):
    for number, directory in enumerate(["docs", "a/docs", "b/docs"]):
        ticket_index.add_source(write_directory(directory, {"README.md": SENTENCES[number], "LICENSE.txt": "MIT."}))
    Path("a").rename("moved")
    Path("moved/docs/README.md").write_text("Edited.")
    ticket_index.add_source("moved/docs", update=True)
    texts = get_texts(ticket_index)
    assert len(texts) == 6
    assert [texts[f"{prefix}README.md"] for prefix in ("", "docs/", "b/docs/")] == [
        SENTENCES[0],
        "Edited.",
        SENTENCES[2],
    ]
    assert_rejected(ticket_index, shutil.copytree("moved/docs", "copy"), "resembles .* --previous-source", update=True)
    assert_rejected(ticket_index, write_directory("docs/sub", make_files([7])), "is inside")


def test_add_source_update_follows_sources_that_move_with_the_index(model):
    index(model, write_directory("project/docs", make_files([0, 1])), "project/index")
    Path("project").rename("renamed")
    source = write_directory("renamed/docs", {"0.md": "Edited.", "1.md": "Also edited."})
    assert get_texts(index(model, source, "renamed/index", update=True)) == {"0.md": "Edited.", "1.md": "Also edited."}


def test_add_source_records_columns_and_metadata_columns(ticket_index):
    source = shutil.copy(CASES_DIRECTORY / "columns_forgotten.csv", "a.csv")
    ticket_index.add_source(source, columns=["Ref code", "Body"], keep=["Subject"])
    expected = get_hits(ticket_index)
    assert sorted(expected) == ["ab", "cd", "ef"]
    for name, flag in itertools.product([source, shutil.copy(source, "b.csv")], ["update", "overwrite"]):
        ticket_index.add_source(name, **{flag: True})
        assert get_hits(ticket_index) == expected
    ticket_index.add_source(write_table("other.csv", make_rows([0])), overwrite=True)
    assert get_hits(ticket_index)["T-0"]["fields"] == {}


def test_add_source_records_encoding_and_column_numbers_per_source(ticket_index):
    rows = [("T-1", "unused", "Die Gebühr ist hoch."), ("T-2", "unused", "It is late.")]
    header = ("a", "b", "c")
    ticket_index.add_source(write_table("a.csv", rows, header, "cp850"), columns=["1", "3"], encoding="cp850")
    for name, encoding in [("a.csv", "cp850"), ("b.csv", "cp850"), ("b.csv", "utf-8")]:
        assert ticket_index.add_source(write_table(name, rows, header, encoding), update=True) == 0
    ticket_index.add_source(write_table("c.csv", [("T-3", SENTENCES[3], "open")], ("id", "text", "status")))
    assert get_texts(ticket_index)["T-3"] == SENTENCES[3]


def test_add_source_update_refreshes_metadata_columns_that_keep_omits(ticket_index):
    header = ("id", "text", "status", "team")
    ticket_index.add_source(write_table("a.csv", [("T-1", SENTENCES[1], "open", "a")], header), keep=["status"])
    ticket_index.add_source(
        write_table("a.csv", [("T-1", SENTENCES[1], "closed", "a")], header), keep=["team"], update=True
    )
    assert get_hits(ticket_index)["T-1"]["fields"] == {"status": "closed", "team": "a"}


def test_add_source_from_an_index_honors_keep_and_retains_sources(ticket_index, model):
    header = ("id", "text", "status", "team")
    rows = [(*row, "open", "billing") for row in make_rows(range(3))]
    ticket_index.add_source(write_table("a.csv", rows, header), keep=["status", "team"])
    assert_rejected(ticket_index, "index", "--keep 'owner'", keep=["owner"], overwrite=True)
    assert_rejected(ticket_index, "index", "--columns", columns=["text"], overwrite=True)
    copied_index = index(model, "index", "nested/copy", keep=["team"])
    assert get_hits(copied_index)["T-0"]["fields"] == {"team": "billing"}
    copied_index.add_source(write_table("a.csv", rows[1:], header), update=True, remove_missing=True)
    assert get_texts(copied_index) == dict(make_rows([1, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update": True}, "--out index contains none"),
        ({"remove_missing": True}, "requires --update"),
        ({"update": True, "remove_missing": True, "keep_missing": True}, "choose one"),
        ({"previous_source": "b.csv"}, "requires an existing index"),
    ],
)
def test_add_source_rejects_flags_before_creating_an_index(ticket_index, options, message):
    with pytest.raises(SimCSEError, match=message):
        ticket_index.add_source(write_table("a.csv", make_rows([0])), **options)
    assert not ticket_index.directory.exists()


@pytest.mark.parametrize("command", ["index", "search"])
def test_index_records_a_moved_model_and_its_prompts(command):
    index(shutil.copytree(MODEL_DIRECTORY, "model"), SENTENCES[:3], "index", query_prompt="find: ")
    Path("model").rename("moved")
    if command == "index":
        index("moved", SENTENCES[:3], "index")
    else:
        search("index", "train", model="moved")
    assert search("index", SENTENCES[1])[0]["id"] == "2"
    index("moved", SENTENCES[:2], "index", overwrite=True)
    assert json.loads(Path("index/index.json").read_text())["options"]["query_prompt"] == "find: "


def test_add_source_does_not_advise_clip_for_illustrated_documents(ticket_index):
    write_directory("docs", {"a.pdf": "%PDF", "b.pdf": "%PDF"})
    Image.new("RGB", (4, 4)).save("docs/logo.png")
    with pytest.raises(SimCSEError, match=r"\.txt") as error:
        ticket_index.add_source("docs")
    assert "clip" not in str(error.value)


@pytest.mark.parametrize("name", ["adapt-run", "static-run", "export"])
def test_add_rejects_long_documents_for_a_short_text_model(name):
    short_text_index = Index("index", STORED_DIRECTORY / "version-2" / name)
    with pytest.raises(SimCSEError, match=r"2 of the index's 5 texts would be over 600"):
        short_text_index.add([*SENTENCES[:3], *LONG_TEXTS[:2]])
    assert not short_text_index.directory.exists()
    short_text_index.add(SENTENCES[:4])
    assert short_text_index.add(LONG_TEXTS[:2]) == 2  # exactly a third
    with pytest.raises(SimCSEError, match="3 of the index's 7"):
        short_text_index.add(LONG_TEXTS[2:3])
    short_text_index.remove(["1", "2", "3"])
    assert len(Index("index").search("train")) == 3


def test_convert_fields_to_columns_formats_lists_and_booleans_as_json():
    fields = [{"x": value} for value in (True, np.False_, ["a", "é"], (1, 2), None, 0, "True")]
    assert convert_fields_to_columns(fields) == {"x": ["true", "false", '["a", "é"]', "[1, 2]", "", "0", "True"]}


@pytest.mark.parametrize("change", ["remove", "add", "overwrite"])
def test_write_on_a_full_database_disk_reports_disk_full(ticket_index, change):
    class FullFile(apsw.VFSFile):
        def xWrite(self, data, offset):  # noqa: N802
            raise apsw.FullError

    class FullVFS(apsw.VFS):
        def xOpen(self, name, flags):  # noqa: N802
            return FullFile(base_vfs, name, flags)

    ticket_index.add(SENTENCES[:5])
    expected = get_hits(ticket_index)
    base_vfs = apsw.vfs_names()[0]
    vfs = FullVFS("full", base_vfs, makedefault=True)
    try:
        with pytest.raises(SimCSEError, match=r"^the disk is full, so index cannot"):
            if change == "remove":
                ticket_index.remove(["1"])
            else:
                ticket_index.add_source(SENTENCES[5:7], overwrite=change == "overwrite")
    finally:
        vfs.unregister()
    assert get_hits(ticket_index) == expected


def test_remove_without_space_for_a_journal_reports_disk_full(ticket_index, monkeypatch):
    def raise_cannot_open(*_, **__):
        raise apsw.CantOpenError("unable to open database file")

    def raise_no_space(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ticket_index.add(SENTENCES[:5])
    monkeypatch.setattr(writer_module.IndexWriter, "_erase_document", raise_cannot_open)
    with pytest.raises(SimCSEError, match="cannot use the index"):
        ticket_index.remove(["1"])
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_no_space)
    with pytest.raises(SimCSEError, match="the disk is full"):
        ticket_index.remove(["1"])


def test_add_on_a_full_embedding_disk_reports_disk_full(ticket_index, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ticket_index.add(SENTENCES[:5])
    monkeypatch.setattr(writer_module.os, "fsync", raise_no_space)
    with pytest.raises(SimCSEError, match="the disk is full"):
        ticket_index.add(SENTENCES[5:7])
    assert len(ticket_index) == 5


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's lists of open and mapped files")
def test_store_files_are_closed_before_they_are_renamed_or_deleted(model, monkeypatch):
    checked_names = []

    def require_closed_file(operation):
        def run_checked_operation(path, *args, **kwargs):
            if path.name.startswith(("store-", "vectors-")):
                open_files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
                assert str(path.resolve()) not in "\n".join([Path("/proc/self/maps").read_text(), *open_files])
                checked_names.append(path.name)
            return operation(path, *args, **kwargs)

        return run_checked_operation

    for version in ("version-1", "version-2"):
        shutil.copytree(STORED_DIRECTORY / version / "index", version)
    monkeypatch.setattr(Path, "replace", require_closed_file(Path.replace))
    monkeypatch.setattr(Path, "unlink", require_closed_file(Path.unlink))
    monkeypatch.setattr(index_directories, "_COMPACTION_THRESHOLD", 0)
    for version in ("version-1", "version-2"):
        search_index = Index(version, model)
        search_index.search("train")
        search_index.add_source(SENTENCES[:4], overwrite=True)
        search_index.search("train")
        search_index.remove(["1", "2", "3"])
    assert len({name for name in checked_names if name.endswith(".f32")}) == 8


def test_add_source_update_mirrors_images_for_any_path_to_their_directory(get_run, toy_data_directory):
    Path("photos").mkdir()
    for number in range(3):
        shutil.copy(toy_data_directory / f"images/{number}.png", "photos")
    photo_index = index(get_run("clip").folder, "photos", "index")
    Path("photos/0.png").unlink()
    photo_index.add_source(Path("photos").absolute(), update=True)
    assert sorted(get_hits(photo_index)) == ["photos/1.png", "photos/2.png"]
    photo_index.add_source(Path("photos").rename("moved"), update=True)
    assert get_texts(photo_index) == {
        f"photos/{number}.png": str(Path(f"moved/{number}.png").absolute()) for number in (1, 2)
    }
