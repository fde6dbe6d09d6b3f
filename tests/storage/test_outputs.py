"""`ManagedOutput`, through which every command writes."""

import pytest

from simcse_st.errors import SimCSEError
from simcse_st.storage import ManagedOutput


def write_files(output, files, **stage_kwargs):
    with output.stage_files(**stage_kwargs) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).write_text(text)


def read_visible_files(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return {name: (directory / name).read_text() for name in names if not name.startswith(".")}


def test_stage_files_replaces_only_owned_files(tmp_path):
    output = ManagedOutput(tmp_path, ["a", "sub/b", "old/c"], marker_patterns=["a"])
    write_files(output, {"a": "1", "sub/b": "1", "old/c": "1"})
    (tmp_path / "sub" / "notes").write_text("foreign")
    write_files(output, {"a": "2"})
    assert read_visible_files(tmp_path) == {"a": "2", "sub/notes": "foreign"}
    assert not (tmp_path / "old").exists()
    write_files(output, {"sub/b": "3"}, partial=True)
    assert output.list_owned_files() == {"a", "sub/b"}


def test_stage_files_rejects_foreign_input_linked_and_modified_files(tmp_path):
    path = tmp_path / "v[1].npy"
    output = ManagedOutput.from_files(path)
    path.write_text("foreign")
    with pytest.raises(SimCSEError, match="was not written by simcse_st"):
        write_files(output, {path.name: "owned"})
    path.unlink()
    write_files(output, {path.name: "owned"})
    with pytest.raises(SimCSEError, match="is an input"):
        write_files(ManagedOutput.from_files(path, inputs=[path]), {})
    path.rename(tmp_path / "moved")
    path.symlink_to(tmp_path / "moved")
    with pytest.raises(SimCSEError, match=r"output path .* exists"):
        write_files(output, {path.name: "new"})
    path.unlink()
    path.write_text("edited")
    with pytest.raises(SimCSEError, match="was modified"):
        write_files(output, {path.name: "new"})
    assert read_visible_files(tmp_path) == {path.name: "edited", "moved": "owned"}


def test_stage_files_backs_up_a_file_created_during_staging(tmp_path):
    with ManagedOutput.from_files(tmp_path / "a").stage_files() as staging_directory:
        (staging_directory / "a").write_text("owned")
        (tmp_path / "a").write_text("foreign")
    assert read_visible_files(tmp_path) == {"a": "owned", "a.kept": "foreign"}


def test_stage_files_replaces_a_recognized_mutable_file_and_backs_up_a_corrupt_one(tmp_path):
    def recognize_files():
        return {"db": True} if read_visible_files(tmp_path).get("db", "").startswith("magic") else {}

    output = ManagedOutput(tmp_path, ["db"], recognize_files=recognize_files, mutable_patterns=["db"])
    (tmp_path / "db").write_text("magic of an earlier release")
    write_files(output, {"db": "magic 1"})
    (tmp_path / "db").write_text("magic 1, appended")
    write_files(output, {"db": "magic 2"})
    assert read_visible_files(tmp_path) == {"db": "magic 2"}
    (tmp_path / "db").write_text("corrupt")
    write_files(output, {"db": "magic 3"})
    assert read_visible_files(tmp_path) == {"db": "magic 3", "db.kept": "corrupt"}


def test_stage_files_rejects_a_concurrent_writer_and_cleans_up_a_failed_first_write(tmp_path):
    output = ManagedOutput(tmp_path / "nested" / "out", ["a"])
    with pytest.raises(SimCSEError, match="another process"), output.stage_files():
        write_files(output, {"a": "1"})
    assert not list(tmp_path.iterdir())
