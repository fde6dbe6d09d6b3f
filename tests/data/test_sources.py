"""Hub sources, with a mock or a loopback server as the Hub."""

import os
import socket
import subprocess
import sys

import datasets
import huggingface_hub
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from loopback_hub import MockHubHandler, MockRepository

from simcse_st.data import hub_splits, sources
from simcse_st.data.readers import read_documents, read_labeled_pairs, read_labeled_texts, read_sentences
from simcse_st.errors import SimCSEError


@pytest.fixture
def mock_dataset(monkeypatch):
    """A function that makes `load_dataset` return the given splits, and returns the list of recorded calls."""

    def install_mock(is_reachable=True, **splits):
        calls = []

        def load_dataset(*arguments):
            calls.append((*arguments, datasets.config.HF_HUB_OFFLINE))
            return DatasetDict(splits)

        monkeypatch.setattr(sources, "is_hub_reachable", lambda hub_id: is_reachable)
        monkeypatch.setattr(datasets, "load_dataset", load_dataset)
        monkeypatch.setattr(hub_splits, "list_remote_splits", lambda hub_id, config: [])
        return calls

    return install_mock


def create_one_row_dataset(text):
    return Dataset.from_dict({"text": [text]})


@pytest.mark.parametrize(
    ("source", "split", "config", "expected_split"),
    [
        ("me/set", "train", None, "train"),
        ("me/set", "validation", None, "dev"),
        ("me/set:test", "train", None, "test"),
        ("me/set:en:test", "train", "en", "test"),
        ("me/set:en:", "validation", "en", "dev"),
    ],
)
def test_read_sentences_parses_config_and_split_from_source(mock_dataset, source, split, config, expected_split):
    calls = mock_dataset(
        train=create_one_row_dataset("train"), dev=create_one_row_dataset("dev"), test=create_one_row_dataset("test")
    )
    rows = read_sentences(source, split=split)
    assert calls == [("me/set", config, False)]
    assert rows.table["text"][:] == [expected_split]
    info = rows.info
    assert info.name == source
    assert info.origin == "hub"
    assert info.hub_id == "me/set"
    assert info.split == expected_split


def test_single_split_is_fallback_only_for_training_and_documents(mock_dataset):
    mock_dataset(corpus=create_one_row_dataset("a"))
    assert read_sentences("me/set").info.split == "corpus"
    assert read_documents("me/set", split="test").info.split == "corpus"
    for source, split in ("me/set", "validation"), ("me/set:train", "train"):
        with pytest.raises(SimCSEError, match=f"no split '{split}': its splits are corpus"):
            read_sentences(source, split=split)


def test_read_labeled_pairs_maps_class_label_names_to_nli_labels(mock_dataset):
    table = Dataset.from_dict({"premise": list("abc"), "hypothesis": list("xyz"), "label": [0, 2, -1]})
    mock_dataset(train=table.cast_column("label", ClassLabel(names=["contradiction", "neutral", "entailment"])))
    rows = read_labeled_pairs("me/set")
    assert rows.table["label"][:] == [2, 0]
    assert rows.info.skipped == {"without consensus": 1}


def test_read_labeled_texts_returns_class_label_names(mock_dataset):
    table = Dataset.from_dict({"text": list("abc"), "label": [1, 0, -1]})
    mock_dataset(train=table.cast_column("label", ClassLabel(names=["billing", "login"])))
    assert read_labeled_texts("me/set").table["label"][:] == ["login", "billing"]


def test_read_sentences_uses_cache_if_hub_is_unreachable(mock_dataset):
    was_offline = datasets.config.HF_HUB_OFFLINE
    calls = mock_dataset(is_reachable=False, train=create_one_row_dataset("cached"))
    assert read_sentences("me/set").table["text"][:] == ["cached"]
    assert calls == [("me/set", None, True)]
    assert was_offline == datasets.config.HF_HUB_OFFLINE


def test_read_sentences_downloads_single_dataset_file(mock_dataset, monkeypatch, tmp_path):
    mock_dataset()
    (tmp_path / "wiki.txt").write_text("One.\n")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, **_: str(tmp_path / name))
    rows = read_sentences("me/set/wiki.txt")
    assert rows.table["text"][:] == ["One."]
    assert rows.info.name == "me/set/wiki.txt"
    assert rows.info.hub_id == "me/set"


@pytest.mark.parametrize("source", ["data/train.txt", "mine/a.csv.gz", "./me/set", "train", "data/sts/a.csv"])
def test_read_sentences_does_not_query_hub_for_missing_local_file(monkeypatch, tmp_path, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "is_hub_reachable", pytest.fail)
    with pytest.raises(SimCSEError, match="no such file"):
        read_sentences(source)


DATASET_CARD = b"""---
configs:
- config_name: default
  data_files:
  - {split: train, path: train.csv}
  - {split: dev, path: dev.csv}
  - {split: test, path: test.csv}
dataset_info:
  features:
  - {name: text, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': billing, '1': login}}}}
  splits:
  - {name: train, num_bytes: 50, num_examples: 2}
  - {name: dev, num_bytes: 50, num_examples: 2}
  - {name: test, num_bytes: 50, num_examples: 2}
---
"""


def create_dataset_repo():
    files = {f"{name}.csv": f"text,label\n{name} one,1\n{name} two,0\n".encode() for name in ("train", "dev", "test")}
    return MockRepository(files | {"README.md": DATASET_CARD})


def test_read_labeled_texts_downloads_only_requested_split(hub, monkeypatch):
    hub.repos["datasets/me/splits"] = create_dataset_repo()
    expected = [{"text": "dev one", "label": "login"}, {"text": "dev two", "label": "billing"}]
    assert read_labeled_texts("me/splits", split="validation").table.to_list() == expected
    assert {request.rpartition("/")[2] for request in hub.requests if request.endswith(".csv")} == {"dev.csv"}
    assert read_labeled_texts("me/splits").table["text"][:] == ["train one", "train two"]
    with pytest.raises(SimCSEError, match="no split 'extra': its splits are train, dev, test"):
        read_labeled_texts("me/splits:extra")

    hub.requests.clear()
    monkeypatch.setattr(sources, "is_hub_reachable", lambda hub_id: False)
    assert read_labeled_texts("me/splits", split="validation").table.to_list() == expected
    with pytest.raises(SimCSEError, match="not in the cache"):
        read_documents("me/splits", split="test")
    assert hub.requests == []


def test_read_labeled_texts_reuses_cache_of_whole_dataset(hub, monkeypatch):
    hub.repos["datasets/me/whole"] = create_dataset_repo()
    datasets.load_dataset("me/whole")
    hub.requests.clear()
    assert read_labeled_texts("me/whole:test").table["text"][:] == ["test one", "test two"]
    assert not [request for request in hub.requests if request.endswith(".csv")]
    monkeypatch.setattr(sources, "is_hub_reachable", lambda hub_id: False)
    assert read_labeled_texts("me/whole:dev").table["text"][:] == ["dev one", "dev two"]


@pytest.mark.parametrize(("source", "gated_suffix"), [("me/gated", ""), ("me/terms", ".csv"), ("me/gated/dev.csv", "")])
def test_read_sentences_gated_dataset_mentions_terms(hub, monkeypatch, source, gated_suffix):
    def send_gated_error(handler, name, repo, revision, filename, body):
        if filename.endswith(gated_suffix):
            return handler.send_reply(403, X_Error_Code="GatedRepo")
        return resolve_public(handler, name, repo, revision, filename, body)

    resolve_public = MockHubHandler.send_file
    monkeypatch.setattr(MockHubHandler, "send_file", send_gated_error)
    hub.repos |= {"datasets/me/gated": create_dataset_repo(), "datasets/me/terms": create_dataset_repo()}
    with pytest.raises(SimCSEError, match=f"gated dataset: accept its terms at {hub.url}/datasets/me/"):
        read_sentences(source)


UNREACHABLE_HUB_SCRIPT = """
import sys, time
from simcse_st.data.readers import read_sentences
from simcse_st.errors import SimCSEError
start = time.monotonic()
for source in "me/set", "me/set/wiki.txt":
    try:
        read_sentences(source)
    except SimCSEError as error:
        print(error)
assert time.monotonic() - start < 10
assert "torch" not in sys.modules
"""


def test_read_sentences_fails_fast_if_hub_is_unreachable(tmp_path):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("HF_") and "proxy" not in name.lower()
        }
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        environment["HF_HOME"] = str(tmp_path)
        result = subprocess.run(
            [sys.executable, "-c", UNREACHABLE_HUB_SCRIPT],
            env=environment,
            capture_output=True,
            text=True,
            timeout=60,
        )
    messages = result.stdout.splitlines()
    assert result.returncode == 0, result.stderr
    assert len(messages) == 2, result.stderr
    for message in messages:
        assert "cannot be reached" in message
        assert "--train" in message
        assert "`demo`" in message
