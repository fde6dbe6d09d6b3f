"""`owner/name@revision`, one commit for each command, and the Hub's download errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents
from loopback_hub import MockRepository

from simcse_st import SimCSEError, encode, publish, train
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import compute_model_digest, resolve_model_directory
from simcse_st.pipeline.provenance import get_hub_model_id

TEXTS = SENTENCES[:3]


@pytest.fixture
def repo(hub, encoder_paths):
    hub.repos["me/model"] = MockRepository(read_directory_contents(encoder_paths["bert"]))
    return hub.repos["me/model"]


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", "{commit}"])
def test_encode_loads_a_pinned_revision_online_and_from_the_cache(hub, repo, encoder_paths, revision):
    source = f"me/model@{revision.format(commit=repo.head)}"
    repo.refs = {"v1.0": repo.head, "refs/pr/1": repo.head}
    repo.commit(read_directory_contents(encoder_paths["roberta"]))
    expected = encode(encoder_paths["bert"], TEXTS)
    np.testing.assert_array_equal(encode(source, TEXTS), expected)
    assert compute_model_digest(source) == repo.refs["v1.0"] != compute_model_digest("me/model")
    hub.faults = {"/": 503}
    np.testing.assert_array_equal(encode(source, TEXTS), expected)


def test_resolve_model_directory_prefers_the_revision_argument(repo):
    first_commit = repo.head
    repo.commit(repo.files)
    assert resolve_model_directory("me/model@main", LoadOptions(revision=first_commit)).name == first_commit


@pytest.mark.parametrize("revision", ["", "v9", "../main", "/main"])
def test_resolve_model_directory_names_an_invalid_revision(repo, revision):
    with pytest.raises(SimCSEError, match=f"revision={revision!r}"):
        resolve_model_directory(f"me/model@{revision}")


def test_get_hub_model_id_removes_the_revision(tmp_path):
    (tmp_path / "model@v1").mkdir()
    sources = ["me/model", "me/model@refs/pr/1", str(tmp_path / "model@v1")]
    assert list(map(get_hub_model_id, sources)) == ["me/model", "me/model", None]


def test_train_resolves_main_once(hub, repo, fast_train_kwargs, tmp_path):
    first_commit = repo.head

    def advance_main_branch(path):
        if "/resolve/" in path:
            repo.commit({"config.json": b"not a model"})

    hub.on_request = advance_main_branch
    run = train(**fast_train_kwargs | {"base_model": "me/model", "max_steps": 2}, out=tmp_path).run
    assert run.sources["base_model"] == first_commit != repo.head
    assert sum("/revision/" in request for request in hub.requests) == 1


def test_enter_hub_scope_pins_only_its_own_thread_and_duration(repo):
    with enter_hub_scope(), ThreadPoolExecutor(1) as executor:
        first_commit = compute_model_digest("me/model")
        repo.commit(repo.files)
        assert compute_model_digest("me/model@main") == first_commit
        assert executor.submit(lambda: compute_model_digest("me/model")).result() == repo.head
    assert compute_model_digest("me/model") == repo.head != first_commit


def test_publish_unpins_its_repository(repo, get_run):
    with enter_hub_scope():
        compute_model_digest("me/model")
        result = publish(get_run("unsup").folder, "me/model", public=True, overwrite=True)
        assert compute_model_digest("me/model") == result.revision


@pytest.mark.parametrize("is_logged_in", [True, False])
def test_resolve_model_directory_names_the_terms_of_a_gated_model(hub, repo, monkeypatch, is_logged_in):
    repo.gated = True
    if not is_logged_in:
        monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(SimCSEError, match=f"gated: accept its terms at {hub.url}/me/model"):
        resolve_model_directory("me/model")
    repo.gated = False
    assert resolve_model_directory("me/model").name == repo.head


@pytest.mark.parametrize(
    ("fault", "expected"), [(429, "rate limit"), ((403, {"X_Error_Code": "EgressLimitReached"}), "download limit")]
)
def test_resolve_model_directory_names_a_hub_limit(hub, repo, fault, expected):
    hub.faults = {"/revision/": fault}
    with pytest.raises(SimCSEError, match=expected):
        resolve_model_directory("me/model")
