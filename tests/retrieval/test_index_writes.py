"""Index writes: erasure, crash safety, migration and concurrency."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import apsw
import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents, write_jsonl
from sentence_transformers import SentenceTransformer
from stored_indexes import read_stored_documents

from simcse_st import Index, SimCSEError, index, remove
from simcse_st.models.fingerprint import Fingerprint
from simcse_st.retrieval.documents import Documents
from simcse_st.retrieval.keywords import compute_passage_terms
from simcse_st.retrieval.store import directory as index_directories
from simcse_st.storage import lock_directory

QUERY = "Where is the train?"
VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/stored/version-1"


@pytest.fixture(scope="module")
def model():
    return SentenceTransformer(str(VERSION_1_DIRECTORY / "run/model"), device="cpu")


@pytest.fixture
def ticket_index(model, tmp_path):
    search_index = Index(tmp_path / "index", model)
    search_index.add(SENTENCES[:30], [f"T-{number}" for number in range(30)])
    return search_index


@pytest.fixture
def version_1_index_directory(tmp_path):
    return shutil.copytree(VERSION_1_DIRECTORY, tmp_path / "first") / "index"


@pytest.fixture
def encoded_passages(monkeypatch):
    """The passages that are encoded for an index."""
    passages = []
    iter_embeddings = Documents.iter_embeddings

    def record_passages(self, encoder, **options):
        passages.extend(self.texts)
        return iter_embeddings(self, encoder, **options)

    monkeypatch.setattr(Documents, "iter_embeddings", record_passages)
    return passages


def get_all_hits(search_index):
    """Return every document by id, with a score that depends on its embedding and on all keywords."""
    return {
        hit["id"]: hit | {"score": pytest.approx(hit["score"], abs=1e-3)} for hit in search_index.search(QUERY, 1000)
    }


def read_embedding_file(index_directory):
    return np.fromfile(next(index_directory.glob("*.f32")), "<f4", offset=64).reshape(-1, 32)


def test_add_and_remove_reject_conflicting_or_unknown_ids(ticket_index):
    assert ticket_index.add(["a", "b", "a"], ["x", "y", "x"]) == 2
    assert ticket_index.add(["b"], ["y"]) == 0
    with pytest.raises(SimCSEError, match=r"'x' is assigned to two .* --update"):
        ticket_index.add(["c", "d"], ["z", "x"])
    with pytest.raises(SimCSEError, match="'z' is assigned to two"):
        ticket_index.add(["c", "d"], ["z", "z"], update=True)
    with pytest.raises(SimCSEError, match="these texts have none"):
        ticket_index.add(["a number would pass for an id"])
    with pytest.raises(SimCSEError, match="no id 'z', so nothing"):
        remove(ticket_index.directory, ["x", "z"])
    assert len(Index(ticket_index.directory)) == 32


def test_update_encodes_only_changed_passages(model, tmp_path, encoded_passages):
    paragraphs = [" ".join(SENTENCES[start : start + 5]) for start in range(0, 30, 5)]
    texts = ["\n\n".join(paragraphs), "a", "b", "c"]
    rows = [{"id": number, "text": text, "status": "open"} for number, text in enumerate(texts)]
    index(model, write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "index", keep=["status"])
    rows[0]["text"] += " Solved."
    rows[1]["status"] = "closed"
    rows[2]["text"] = "edited"
    source = write_jsonl(tmp_path / "a.jsonl", [*rows, {"id": 9, "text": "new", "status": "open"}])
    encoded_passages.clear()
    updated_index = index(model, source, tmp_path / "index", update=True)
    assert encoded_passages[0].endswith("Solved.")
    assert paragraphs[0] not in encoded_passages[0]
    assert encoded_passages[1:] == ["edited", "new"]
    assert get_all_hits(updated_index) == get_all_hits(index(model, source, tmp_path / "fresh", keep=["status"]))
    assert updated_index.add(["again"], ["1"], update=True) == 1
    assert get_all_hits(updated_index)["1"]["fields"] == {"status": "closed"}


def test_update_without_ids_only_adds(model, tmp_path):
    index(model, ["a", "b", "b"], tmp_path)
    assert len(index(model, ["a", "b", "c"], tmp_path, update=True)) == 4
    with pytest.raises(SimCSEError, match="cannot identify the changed rows"):
        index(model, ["a", "edited", "c"], tmp_path, update=True)


class SecretDocument(NamedTuple):
    word: str
    note: str
    body: str


def add_secret_documents(search_index, documents_by_id, **options):
    texts = [f"{document.word} {document.body}" for document in documents_by_id.values()]
    fields = [{"note": document.note} for document in documents_by_id.values()]
    search_index.add(texts, list(documents_by_id), fields=fields, **options)


@pytest.mark.parametrize(("seed", "compacts"), [(0, True), (1, False)])
def test_remove_and_update_erase_rows_from_disk(model, tmp_path, monkeypatch, seed, compacts):
    monkeypatch.setattr(index_directories, "_COMPACTION_THRESHOLD", 10 if compacts else 1010)
    rng = random.Random(seed)
    search_index = Index(tmp_path / "index", model)
    live_documents = {}
    erased_secrets = []

    def generate_secret():
        return f"zq{rng.getrandbits(48):x}"

    def upsert_documents(ids):
        for document_id in ids:
            if previous := live_documents.get(document_id):
                erased_secrets.extend([previous.word, previous.note])
            word = generate_secret()
            note = generate_secret()
            body = " ".join(rng.sample(SENTENCES, rng.choice([1, 1, 2, 3, 9])))
            live_documents[document_id] = SecretDocument(word, note, body)
        add_secret_documents(
            search_index, {document_id: live_documents[document_id] for document_id in ids}, update=True
        )

    upsert_documents([generate_secret() for _ in range(150)])
    for _ in range(12):
        upsert_documents([*rng.sample(sorted(live_documents), 2), generate_secret()])
        removed_ids = rng.sample(sorted(live_documents), 10)
        search_index.remove(removed_ids)
        for document_id in removed_ids:
            document = live_documents.pop(document_id)
            erased_secrets.extend([document_id, document.word, document.note])
        stored_bytes = b"".join(read_directory_contents(search_index.directory).values())
        assert [secret for secret in erased_secrets if secret.encode() in stored_bytes] == []

    live_words = [document.word for document in live_documents.values()]
    assert all(word.encode() in stored_bytes for word in live_words)
    database = apsw.Connection(str(next(search_index.directory.glob("*.sqlite"))))
    assert database.pragma("integrity_check") == "ok"
    blocks = b"".join(block for (block,) in database.execute("SELECT block FROM keywords_data"))
    assert not any(compute_passage_terms(secret)[0][6:].encode() in blocks for secret in erased_secrets)
    assert all(compute_passage_terms(word)[0][6:].encode() in blocks for word in live_words)
    rebuilt_index = Index(tmp_path / "rebuilt", model)
    add_secret_documents(rebuilt_index, live_documents)
    assert get_all_hits(search_index) == get_all_hits(rebuilt_index)
    embeddings = read_embedding_file(search_index.directory)
    expected_count = len(read_embedding_file(rebuilt_index.directory))
    assert embeddings.any(axis=1).sum() == expected_count
    assert (len(embeddings) < 2 * expected_count) == compacts


def test_add_works_after_removing_every_document(ticket_index):
    ticket_index.remove(list(get_all_hits(ticket_index)))
    assert len(ticket_index) == 0
    assert ticket_index.search(QUERY) == []
    assert ticket_index.add(["Back."], ["T-1"]) == 1
    assert list(get_all_hits(ticket_index)) == ["T-1"]


def run_in_killable_child(action, kill_step):
    """Run `action` in a child process, which is killed before its system or SQLite call number `kill_step`.

    Returns one more than the number of such calls, or None if the child was killed.
    """
    read_descriptor, write_descriptor = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        step_counter = itertools.count(1)
        counted_calls = {"fsync", "replace", "rename", "unlink", "truncate", "flush", "execute", "executemany"}

        def kill_at_step(frame, event, function):
            if event == "c_call" and function.__name__ in counted_calls and next(step_counter) == kill_step:
                os.kill(os.getpid(), signal.SIGKILL)

        def flush_before_commit(connection):  # as a transaction that exceeds the page cache does
            connection.set_exec_trace(lambda _, sql, __: "SET json" not in sql or not connection.cache_flush())

        try:
            apsw.connection_hooks.append(flush_before_commit)
            sys.setprofile(kill_at_step)
            action()
            os.write(write_descriptor, str(next(step_counter)).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as pipe:
        _, status = os.waitpid(child_pid, 0)
        return None if os.WIFSIGNALED(status) else int(pipe.read())


@pytest.mark.parametrize("change", ["add", "update", "remove", "overwrite", "migration"])
def test_killed_write_leaves_the_old_or_the_new_index(
    ticket_index, version_1_index_directory, model, tmp_path, monkeypatch, change
):
    source = version_1_index_directory if change == "migration" else ticket_index.directory
    index_directory = tmp_path / "copy"
    write_action = {
        "add": lambda: Index(index_directory, model).add(SENTENCES[40:45], list("abcde")),
        "update": lambda: Index(index_directory, model).add(SENTENCES[40:42], ["T-1", "T-2"], update=True),
        "remove": lambda: remove(index_directory, ["T-1", "T-2"]),
        "overwrite": lambda: index(model, SENTENCES[40:45], index_directory, overwrite=True),
        "migration": lambda: Index(index_directory),
    }[change]
    # The fingerprint is cached, since this test is about the files, and it opens the index more than 40 times.
    fingerprint = Fingerprint.from_model(model)
    monkeypatch.setattr(Fingerprint, "from_model", lambda _: fingerprint)

    def run_on_copy(action, kill_step=None):
        shutil.rmtree(index_directory, ignore_errors=True)
        shutil.copytree(source, index_directory)
        step_count = run_in_killable_child(action, kill_step) if action else None
        manifest = json.loads(
            (index_directory / "index.json").read_text()
        )  # before opening, which completes a migration
        search_index = Index(index_directory, model)
        hits = get_all_hits(search_index)
        search_index.remove([])  # any write deletes what the killed one left
        suffixes = [path.suffix for path in index_directory.glob("[!.]*") if "journal" not in path.name]
        assert sorted(suffixes) == [".f32", ".json", ".sqlite"]
        passage_count = sum(len(embeddings) for *_, embeddings in read_stored_documents(index_directory))
        assert read_embedding_file(index_directory).any(axis=1).sum() == passage_count
        assert not list(index_directory.glob(".simcse-st/draft*"))
        return step_count, (manifest["format_version"], hits)

    _, old_state = run_on_copy(None)
    step_count, new_state = run_on_copy(write_action)
    assert old_state != new_state
    if change == "migration":
        assert (old_state[0], new_state[0]) == (1, 3)
        expected_texts = {document_id: text for document_id, text, _ in read_stored_documents(source)}
        for _, hits in (old_state, new_state):
            assert {document_id: hit["text"] for document_id, hit in hits.items()} == expected_texts
    states = []
    for kill_step in np.unique(np.linspace(1, step_count - 1, 20).round()):
        completed_step_count, state = run_on_copy(write_action, kill_step)
        assert completed_step_count is None
        assert state in (old_state, new_state)
        states.append(state)
    assert states[0] == old_state
    assert states[-1] == new_state


def test_migration_keeps_every_row_and_embedding(version_1_index_directory, model, encoded_passages):
    stored_embeddings = np.fromfile(version_1_index_directory / "vectors-1.f32", "<f4").reshape(5, 32)
    (version_1_index_directory / "texts-2024.jsonl").write_text("mine")
    with (version_1_index_directory / "texts-1.jsonl").open("a") as lines:
        lines.write('["6", "left by a killed wri')
    hits = sorted(Index(version_1_index_directory).search(QUERY, mode="vectors"), key=lambda hit: hit["id"])
    assert [(hit["id"], hit["text"]) for hit in hits] == list(zip("12345", SENTENCES, strict=False))
    cosines = stored_embeddings @ model.encode(QUERY, normalize_embeddings=True)
    assert [hit["score"] for hit in hits] == pytest.approx(cosines, abs=1e-6)
    assert encoded_passages == []
    assert [path.name for path in version_1_index_directory.glob("*-[0-9]*.*") if "store" not in path.name] == [
        "texts-2024.jsonl"
    ]
    assert Index(version_1_index_directory).add([SENTENCES[0], "A zebra."]) == 1
    assert Index(version_1_index_directory).search("zebra")[0]["id"] == "7"


def test_search_reads_a_version_1_index_on_a_read_only_disk(version_1_index_directory, monkeypatch):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    original_files = read_directory_contents(version_1_index_directory)
    monkeypatch.setattr(index_directories, "lock_directory", raise_read_only)  # permissions would not stop root
    assert Index(version_1_index_directory).search("caffeine")[0]["id"] == "3"
    assert read_directory_contents(version_1_index_directory) == original_files


@pytest.mark.parametrize("corruption", ["truncated", "garbled", "missing"])
@pytest.mark.parametrize("pattern", ["index.json", "*.sqlite", "*.f32", "vectors-1.f32", "texts-1.jsonl"])
def test_corrupt_index_raises_and_can_be_rebuilt(ticket_index, version_1_index_directory, model, pattern, corruption):
    index_directory = version_1_index_directory if "-1" in pattern else ticket_index.directory
    (path,) = index_directory.glob(pattern)
    path.write_bytes(path.read_bytes()[:100] if corruption == "truncated" else b"foreign data")
    if corruption == "missing":
        path.unlink()
    with pytest.raises(SimCSEError, match=r"corrupt .* --overwrite"):
        Index(index_directory, model).search(QUERY)
    if pattern.endswith("f32"):
        assert len(index(model, index_directory, index_directory, overwrite=True)) in (5, 30)
    assert list(get_all_hits(index(model, ["New."], index_directory, overwrite=True))) == ["1"]
    assert corruption != "garbled" or b"foreign data" in read_directory_contents(index_directory).values()


def test_index_leaves_foreign_files_unchanged(model, tmp_path):
    source = write_jsonl(tmp_path / "texts-2024.jsonl", [{"text": "Mine."}])
    with pytest.raises(SimCSEError, match="is not an index, and contains texts-2024"):
        index(model, source, tmp_path)
    (tmp_path / "index.json").write_text('{"name": "another tool"}')
    original_files = read_directory_contents(tmp_path)
    for overwrite in (False, True):
        with pytest.raises(SimCSEError):
            index(model, source, tmp_path, overwrite=overwrite)
    assert original_files.items() <= read_directory_contents(tmp_path).items()


def test_index_rejects_a_locked_directory_and_a_newer_format(ticket_index, monkeypatch):
    monkeypatch.setattr(index_directories, "_LOCK_TIMEOUT_SECONDS", 0)
    with lock_directory(ticket_index.directory), pytest.raises(SimCSEError, match="another process"):
        ticket_index.add(["new"], ["new"])
    (ticket_index.directory / "index.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(SimCSEError, match="upgrade"):
        Index(ticket_index.directory)


def test_concurrent_operations_match_sequential_results(model, tmp_path):
    shared_index = Index(tmp_path, model)
    shared_index.add(SENTENCES[:40], range(40), fields=[{"owner": "all"}] * 40)
    texts = [f"{SENTENCES[100 + number]} E{number}00" for number in range(64)]

    def add_search_and_remove(number):
        document_id = f"worker-{number}"
        shared_index.add([texts[number]], [document_id], fields=[{"owner": document_id}])
        hits = shared_index.search(texts[number], mode="vectors", where="owner=all")
        assert shared_index.search(f"E{number}00", 1)[0]["id"] == document_id
        assert shared_index.remove([document_id]) == 1
        assert shared_index.search(texts[number], where=f"owner={document_id}") == []
        return hits

    original_hits = get_all_hits(shared_index)
    expected_results = [shared_index.search(text, mode="vectors") for text in texts]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(add_search_and_remove, range(len(texts))))
    for hits, expected_hits in zip(results, expected_results, strict=True):
        assert hits == [hit | {"score": pytest.approx(hit["score"], abs=1e-6)} for hit in expected_hits]
    assert get_all_hits(shared_index) == original_hits
