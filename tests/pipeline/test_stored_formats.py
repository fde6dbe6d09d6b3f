"""Files of every release open in later ones. `fixtures/stored/` has a toy run and index of each format version."""

import errno
import json
import shutil
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
import pytest
from factories import DEV_PATH, SENTENCES, read_directory_contents, write_jsonl
from sentence_transformers import SentenceTransformer
from stored_indexes import read_stored_documents

from simcse_st import Index, SimCSEError, evaluate, load_run, publish
from simcse_st.models.fingerprint import Fingerprint
from simcse_st.retrieval.store import directory as index_directories

STORED_DIRECTORY = Path(__file__).parents[1] / "fixtures/stored"


def list_versions(kind):
    return sorted(path.parent.name for path in STORED_DIRECTORY.glob(f"*/{kind}"))


@pytest.fixture
def stored_directory(tmp_path):
    """A copy, since opening may migrate."""
    return shutil.copytree(STORED_DIRECTORY, tmp_path / "stored")


@pytest.mark.parametrize("version", list_versions("run"))
def test_stored_run_loads_evaluates_and_publishes(stored_directory, version):
    run_directory = stored_directory / version / "run"
    run = load_run(run_directory)
    assert evaluate(run_directory, data=DEV_PATH)["dev"]["spearman"] == pytest.approx(run.dev_spearman, abs=0.02)
    assert f"{run.dev_spearman:.2f}" in publish(run_directory, "me/model", dry_run=True).card


@pytest.mark.parametrize("version", list_versions("index"))
def test_stored_index_supports_search_and_remove(stored_directory, version):
    index = Index(stored_directory / version / "index")
    hit = index.search(SENTENCES[3], mode="vectors")[0]
    assert (hit["id"], hit["text"], hit["score"]) == ("4", SENTENCES[3], pytest.approx(1))
    # Removal recomputes each row's keywords, so it deletes all of them only if their computation is unchanged.
    index.remove([hit["id"] for hit in index.search("anything", len(index))])
    (database,) = index.directory.glob("*.sqlite")
    assert apsw.Connection(str(database)).execute("SELECT count(*) FROM occurrences").get == 0


def replace_stored_keywords(index_directory):
    """Store keywords that `terms` does not produce, as an index has once a release changes that function."""
    for path in index_directory.glob("*.sqlite"):
        with closing(apsw.Connection(str(path))) as database:
            database.execute("INSERT INTO keywords (keywords) VALUES ('delete-all')")
            database.execute("INSERT INTO keywords (rowid, terms) SELECT row, 'abcdef0123' FROM passages")


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_index_migration_keeps_embeddings_and_rebuilds_keywords(stored_directory, monkeypatch, version, read_only):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    directory = stored_directory / version / "index"
    expected = read_stored_documents(directory)
    replace_stored_keywords(directory)
    original_files = read_directory_contents(directory)
    if read_only:
        monkeypatch.setattr(index_directories, "lock_directory", raise_read_only)
    index = Index(directory)
    query_embedding = index.model.encode(SENTENCES[60], normalize_embeddings=True)
    hits = {hit["id"]: hit for hit in index.search(SENTENCES[60], 99, mode="vectors")}
    assert len(hits) == len(expected)
    for document_id, text, embeddings in expected:
        assert hits[document_id]["text"] == text
        assert hits[document_id]["score"] == pytest.approx(np.max(embeddings @ query_embedding), abs=1e-5)
        assert index.search(text, mode="keywords")[0]["id"] == document_id
    if read_only:
        assert read_directory_contents(directory) == original_files
        return
    assert json.loads((directory / "index.json").read_text())["format_version"] == 3
    assert sorted(path.suffix for path in directory.glob("[!.]*")) == [".f32", ".json", ".sqlite"]
    expected_embeddings = {document_id: embeddings for document_id, _, embeddings in expected}
    for document_id, _, embeddings in read_stored_documents(directory):
        np.testing.assert_array_equal(embeddings, expected_embeddings[document_id])
    index.remove(list(hits))
    database = apsw.Connection(str(next(directory.glob("*.sqlite"))))
    assert database.execute("SELECT (SELECT count(*) FROM occurrences), count(*) FROM frequencies").get == (0, 0)


def test_index_update_after_migration_requires_a_flag_for_rows_of_unknown_source(stored_directory, tmp_path):
    index = Index(stored_directory / "version-1/index")
    source = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in SENTENCES[:4]])
    with pytest.raises(SimCSEError, match=r"lacks 1 of 5 .*'5'.* another source"):
        index.add_source(source, update=True)
    index.add_source(source, update=True, keep_missing=True)
    write_jsonl(source, [{"text": text} for text in SENTENCES[1:4]])
    index.add_source(source, update=True, remove_missing=True)
    assert index.last_changes.removed_ids == ["1"]
    assert sorted(hit["id"] for hit in index.search("anything")) == ["2", "3", "4", "5"]


def test_version_1_index_applies_the_default_prompt_to_every_text(stored_directory):
    """Release 0.1.0 did, so new rows and queries must too, or they would not match the stored embeddings."""
    version_directory = stored_directory / "version-1"
    model = SentenceTransformer(
        str(version_directory / "run/model"), prompts={"any": "about: "}, default_prompt_name="any"
    )
    manifest = json.loads((version_directory / "index/index.json").read_text())
    manifest["fingerprint"] = Fingerprint.from_model(model).model_dump()
    (version_directory / "index/index.json").write_text(json.dumps(manifest))
    index = Index(version_directory / "index", model)
    index.add([SENTENCES[50]])
    (hit,) = (hit for hit in index.search(SENTENCES[60], 99, mode="vectors") if hit["text"] == SENTENCES[50])
    assert hit["score"] == pytest.approx(model.similarity(*model.encode(SENTENCES[50:61:10])).item(), abs=1e-5)


def test_version_1_run_migration_keeps_every_metric(stored_directory):
    stored_record = json.loads((stored_directory / "version-1/run/run.json").read_text())
    run = load_run(stored_directory / "version-1/run")
    for stored_metrics, loaded_scores in (
        (stored_record["dev"]["trained"], run.dev.trained),
        (stored_record["dev"]["untrained"], run.dev.start),
    ):
        assert loaded_scores.figures == {name: value for name, value in stored_metrics.items() if value is not None}
    migrated_record = json.loads(run.model_dump_json())
    assert {name for name in stored_record if migrated_record[name] != stored_record[name]} <= {
        "format_version",
        "dev",
        "test",
    }


def test_version_1_card_template_renders_old_and_new_runs(stored_directory, get_run):
    template_path = stored_directory / "version-1/card-template.md"
    for run_directory in (stored_directory / "version-1/run", get_run("distil").folder):
        card = publish(run_directory, "me/model", dry_run=True, card_template=template_path).card
        assert f"| untrained | {load_run(run_directory).dev.start.spearman:.2f} |" in card
