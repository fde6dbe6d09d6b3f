"""`publish` and `--push-to-hub`, with the real huggingface_hub client and a loopback Hub."""

import re
import shutil

import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents, serve_datasets
from huggingface_hub import ModelCard
from loopback_hub import TOKEN, MockRepository
from sentence_transformers import SentenceTransformer

from simcse_st import SimCSEError, load_run, publish, train
from simcse_st.cli.main import main
from simcse_st.publishing.model_card import render_card

RECIPES = ["unsup", "sup", "robust", "sup-robust", "prompt", "distil", "sbert", "clip"]
REPOSITORY_METADATA_NAMES = {".gitattributes", "simcse_st.json"}


@pytest.fixture
def run_directory(get_run):
    return get_run("unsup").folder


@pytest.mark.parametrize("recipe", RECIPES)
def test_publish_uploads_a_model_that_the_usage_example_loads(hub, get_run, toy_data_directory, recipe, capsys):
    train_result = get_run(recipe)
    publish_result = publish(train_result.folder, "me/model")
    repo = hub.repos["me/model"]
    assert publish_result.revision == repo.head
    assert publish_result.url == f"{hub.url}/me/model"
    assert repo.private
    assert len(repo.commits) == 2
    assert set(repo.files) == {*REPOSITORY_METADATA_NAMES, *read_directory_contents(train_result.folder / "model")}

    card = ModelCard(repo.files["README.md"].decode())
    test_split = train_result.run.test
    assert [result.metric_value for result in card.data.eval_results] == [round(test_split.trained.headline, 2)]
    assert (card.data.language, card.data.license, card.data.datasets) == (None, None, None)
    assert f"| {test_split.untrained.headline:.2f} |" in card.text
    assert "(dev_curve.png)" in card.text
    assert not re.search(r"STS-B(?!\.)|SNLI's|\bNone\b", card.text)
    uploaded_bytes = b"".join(repo.files.values())
    for secret in (TOKEN, str(toy_data_directory.parent), *SENTENCES[:200]):
        assert secret.encode() not in uploaded_bytes

    usage_example = re.search(r"```python\n(.*?)```", card.text, re.S)[1]
    exec(usage_example, {})
    assert '"me/model"' in usage_example
    assert "tensor([[" in capsys.readouterr().out


def test_publish_requires_the_public_flag_for_a_public_repository(hub, run_directory):
    hub.repos["me/model"] = MockRepository()
    for overwrite in (False, True):
        with pytest.raises(SimCSEError, match="is public: pass --public"):
            publish(run_directory, "me/model", overwrite=overwrite)
    assert len(hub.repos["me/model"].commits) == 1
    assert not publish(run_directory, "me/model", public=True).private
    hub.repos["me/secret"] = MockRepository(private=True)
    assert publish(run_directory, "me/secret", public=True).private


def test_publish_updates_the_same_model_but_preserves_manual_edits(hub, run_directory):
    publish(run_directory, "me/model")
    repo = hub.repos["me/model"]
    repo.commit(repo.files | {"onnx/model_O2.onnx": b"a conversion of these weights"})
    publish(run_directory, "me/model", license="mit")
    assert b"license: mit" in repo.files["README.md"]
    assert "onnx/model_O2.onnx" in repo.files
    published_files = repo.files
    for name in ("README.md", "dev_curve.png", "config_sentence_transformers.json", "simcse_st.json"):
        edited_files = published_files | {name: published_files[name] + b"\nA manual edit."}
        repo.commit(edited_files)
        with pytest.raises(SimCSEError, match="--overwrite"):
            publish(run_directory, "me/model")
        assert repo.files == edited_files


def test_publish_with_overwrite_deletes_the_previous_model_files(hub, get_run, run_directory):
    publish(get_run("prompt").folder, "me/model")
    repo = hub.repos["me/model"]
    foreign_files = {"LICENSE": b"foreign", "notes/config.json": b"{}", "onnx/notes.md": b"foreign"}
    repo.commit(repo.files | foreign_files | {"onnx/model.onnx": b"old", "openvino/openvino_model.bin": b"old"})
    with pytest.raises(SimCSEError, match=r"another model.*--overwrite"):
        publish(run_directory, "me/model")
    publish(run_directory, "me/model", overwrite=True)
    model_files = read_directory_contents(run_directory / "model")
    assert set(repo.files) == {*REPOSITORY_METADATA_NAMES, *foreign_files, *model_files}
    assert len(repo.commits) == 4


@pytest.mark.parametrize("name", ["pytorch_model.bin", "README.md", "model.gguf"])
def test_publish_requires_overwrite_for_foreign_repository(hub, run_directory, name):
    repo = MockRepository({name: b"foreign"}, private=True)
    hub.repos["me/model"] = repo
    with pytest.raises(SimCSEError, match="--overwrite"):
        publish(run_directory, "me/model")
    assert len(repo.commits) == 1
    publish(run_directory, "me/model", overwrite=True)
    assert (repo.files.get(name) == b"foreign") == (name == "model.gguf")


@pytest.mark.parametrize(
    ("repo_kwargs", "train_kwargs", "expected_message"),
    [
        ({}, {}, "is public"),
        ({"private": True, "writable": False}, {}, "403"),
        ({"private": True, "files": {"README.md": b"# Foreign"}}, {"overwrite": True}, "edited manually"),
        ({"private": True, "files": {"model.safetensors": b"foreign"}}, {"overwrite": True}, "another model"),
        (None, {"license": "apache2"}, "license"),
    ],
)
def test_train_checks_the_repository_before_training(
    hub, fast_train_kwargs, tmp_path, repo_kwargs, train_kwargs, expected_message
):
    hub.repos = {} if repo_kwargs is None else {"me/a": MockRepository(**repo_kwargs)}
    repo_ids = set(hub.repos)
    with pytest.raises(SimCSEError, match=expected_message):
        train(**fast_train_kwargs, **train_kwargs, push_to_hub="me/a", out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    assert set(hub.repos) == repo_ids


def test_train_resume_republishes_a_finished_run(hub, fast_train_kwargs, tmp_path):
    train_kwargs = fast_train_kwargs | {"push_to_hub": "me/a", "resume": True, "out": tmp_path}
    first_result = train(**train_kwargs).publish_result
    second_result = train(**train_kwargs).publish_result
    assert first_result.card == second_result.card
    assert second_result.revision == hub.repos["me/a"].head


@pytest.mark.parametrize("path", ["/repos/create", "/commit/"])
def test_publish_reports_each_hub_error_and_can_be_retried(hub, run_directory, path):
    original_files = read_directory_contents(run_directory)
    expected_messages = {status: str(status) for status in (401, 403, 429, 500, 503)}
    expected_messages[409] = "409|cannot publish"  # from /repos/create it means "already exists", which is false here
    expected_messages["drop"] = "connection"
    for fault, expected_message in expected_messages.items():
        hub.faults = {path: fault}
        with pytest.raises(SimCSEError, match=expected_message) as exception_info:
            publish(run_directory, "me/model")
        assert TOKEN not in str(exception_info.value)
        assert read_directory_contents(run_directory) == original_files
    hub.faults = {}
    assert publish(run_directory, "me/model").revision == hub.repos["me/model"].head


def test_publish_detects_wrong_weights_before_and_after_the_upload(hub, get_run, run_directory, tmp_path):
    other_weights = (get_run("robust").folder / "model/model.safetensors").read_bytes()
    corrupt_directory = shutil.copytree(run_directory, tmp_path / "run")
    (corrupt_directory / "model/model.safetensors").write_bytes(other_weights)
    with pytest.raises(SimCSEError, match="does not reproduce the trained model's embeddings"):
        publish(corrupt_directory, "me/model")
    assert not hub.requests
    hub.on_commit = lambda files: files.update({"model.safetensors": other_weights})
    with pytest.raises(SimCSEError, match=r"at revision \w+ does not reproduce"):
        publish(run_directory, "me/model")


@pytest.mark.parametrize("command", ["encode {} texts.txt --out v.npy", "export {} --out m", "publish {} me/m"])
def test_command_does_not_query_the_hub_for_a_mistyped_run(hub, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("A dog runs.\n")
    assert main(command.format("runs/adpat").split()) == 1
    assert "runs/adpat" in capsys.readouterr().err
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "value"), [("learning_rate", 0.5), ("base_model", "a/b"), ("seed", 1), ("licence", "mit")]
)
def test_publish_rejects_a_field_that_is_not_a_card_field(hub, run_directory, name, value):
    with pytest.raises(SimCSEError, match=f"{name}={value!r}: the card fields are authors"):
        publish(run_directory, "me/model", license="mit", **{name: value})
    assert not hub.requests


@pytest.mark.parametrize("path", ["/preupload/", "/commit/"])
@pytest.mark.parametrize(
    "headers",
    [{"X_Error_Code": "StorageLimitReached"}, {"X_Error_Message": "Private repository storage limit reached"}],
)
def test_publish_reports_a_full_quota_and_not_a_token_error(hub, run_directory, path, headers):
    hub.faults = {path: (403, headers)}
    with pytest.raises(SimCSEError, match="storage quota") as exception_info:
        publish(run_directory, "me/model")
    assert "token" not in str(exception_info.value)


def test_publish_dry_run_lists_only_model_files_without_network(hub, run_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("HF_TOKEN")
    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    (run_copy / "model/tickets.json").write_text("[]")
    assert main(["publish", str(run_copy), "me/model", "--dry-run", "--license", "mit", "--language", "de"]) == 0
    stdout = capsys.readouterr().out
    for expected in ("license: mit", "- de", "model.safetensors"):
        assert expected in stdout
    assert "tickets" not in stdout
    assert not hub.requests


@pytest.mark.parametrize(
    ("token", "repo_id", "expected_message"),
    [
        ("", "me/a", "requires a .* token"),
        ("bad", "me/a", "401"),
        (TOKEN, "you/a", "403"),
        (TOKEN, "a b/c", "not a rep"),
    ],
)
def test_train_checks_hub_access_before_training(
    hub, fast_train_kwargs, tmp_path, monkeypatch, token, repo_id, expected_message
):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SimCSEError, match=expected_message):
        train(**fast_train_kwargs, push_to_hub=repo_id, out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


def test_push_to_hub_of_a_downloaded_model_retains_the_previous_id(hub, run_directory):
    """docs/publishing.md documents this behavior of sentence-transformers."""
    publish(run_directory, "me/first")
    SentenceTransformer("me/first", device="cpu").push_to_hub("me/second")
    assert b'SentenceTransformer("me/first")' in hub.repos["me/second"].files["README.md"]


def test_push_to_hub_preserves_the_generated_card(hub, get_run):
    train_result = get_run("prompt")
    model = SentenceTransformer(train_result.model_path, device="cpu")
    model.push_to_hub("me/stock")
    expected_card = render_card(train_result.run, "me/stock").replace("# stock\n", "# toy-bert-prompt\n")
    assert hub.repos["me/stock"].files["README.md"].decode() == expected_card
    actual = SentenceTransformer("me/stock").encode(SENTENCES[:3])
    np.testing.assert_allclose(actual, model.encode(SENTENCES[:3]), atol=1e-5)


def test_train_with_defaults_reads_hub_datasets_and_pushes(
    hub, encoder_paths, toy_data_directory, tmp_path, monkeypatch, capsys
):
    serve_datasets(hub, toy_data_directory / "dev.tsv")
    hub.repos["google-bert/bert-base-uncased"] = MockRepository(read_directory_contents(encoder_paths["bert"]))
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--push-to-hub", "me/model"]) == 0

    run = load_run("runs/unsup")
    assert run.command == ["simcse-st", "train", "unsup"]
    assert run.train_data.skipped["without consensus"] == 1
    assert (run.dev.data.split, run.test.data.split) == ("validation", "test")
    assert run.dev.trained.alignment
    repo = hub.repos["me/model"]
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.datasets, card.data.language, card.data.license) == (["stanfordnlp/snli"], ["en"], "apache-2.0")
    assert "| dev | STS-B | 100 |" in card.text
    assert "SNLI's" in card.text
    assert repo.head in capsys.readouterr().out
