"""Hub requests succeed, or fail in bounded time, whatever the environment's timeouts are."""

import os

import huggingface_hub
import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents, run_python
from loopback_hub import MockRepository

from simcse_st import SimCSEError, encode, publish
from simcse_st.hub import connectivity, timeouts
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.sources import resolve_model_directory


@pytest.fixture
def stall_requests(hub, monkeypatch):
    """`stall_requests(substring)` leaves matching requests unanswered, and shortens the timeout of those alone."""
    monkeypatch.setattr(connectivity, "_next_probe_time", 0.0)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry backoff
    stalled_substrings = []

    def shorten_timeout(request):
        is_bounded = request.extensions["timeout"]["read"] is not None
        if any(substring in request.url.path for substring in stalled_substrings):
            assert is_bounded, "the request would block forever"
            request.extensions["timeout"]["read"] = 0.2

    def stall_requests(substring):
        stalled_substrings.append(substring)
        hub.faults[substring] = "stall"

    huggingface_hub.get_session().event_hooks["request"].append(shorten_timeout)
    yield stall_requests
    huggingface_hub.close_session()


def record_timeouts():
    """Return a list that receives the timeouts of each request of the current client."""
    recorded_timeouts = []
    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(lambda request: recorded_timeouts.append(request.extensions["timeout"]))
    return recorded_timeouts


def test_download_succeeds_with_an_etag_timeout_that_overflows_select(hub, encoder_paths, tmp_path):
    hub.repos["owner/encoder"] = MockRepository(read_directory_contents(encoder_paths["bert"]))
    environment = os.environ | {
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
        "HF_HOME": str(tmp_path),
    }
    script = "import simcse_st; print(simcse_st.encode('owner/encoder', ['A dog runs.']).shape)"
    assert run_python("-c", script, env=environment).strip() == "(1, 32)"


def test_publish_sets_a_timeout_on_every_request(hub, get_run):
    run_directory = get_run("unsup").folder
    huggingface_hub.close_session()  # as the library does after a connection error
    recorded_timeouts = record_timeouts()
    publish(run_directory, "me/model")
    assert len(recorded_timeouts) == len(hub.requests) > 10
    assert all(None not in request_timeouts.values() for request_timeouts in recorded_timeouts)
    huggingface_hub.close_session()


def test_install_timeout_hook_preserves_application_timeouts(hub):
    hub.repos["me/model"] = MockRepository()
    recorded_timeouts = record_timeouts()
    huggingface_hub.model_info("me/model")
    with enter_hub_scope():
        huggingface_hub.model_info("me/model")
        huggingface_hub.model_info("me/model", timeout=700)
    assert [entry["read"] for entry in recorded_timeouts] == [None, timeouts.DEFAULT_TIMEOUT_SECONDS, 700]
    huggingface_hub.close_session()


@pytest.mark.parametrize("path", ["/repos/create", "/commit/"])
def test_publish_reports_a_timeout_before_the_commit(hub, get_run, stall_requests, path):
    stall_requests(path)
    with pytest.raises(SimCSEError, match=r"connection to the Hub failed \(ReadTimeout"):
        publish(get_run("unsup").folder, "me/model")


@pytest.mark.parametrize(("path", "is_verified"), [("/api/datasets/", True), ("/revision/", True), ("/tree/", False)])
def test_publish_succeeds_despite_a_timeout_after_the_commit(hub, get_run, stall_requests, caplog, path, is_verified):
    hub.on_commit = lambda files: stall_requests(path)
    assert publish(get_run("unsup").folder, "me/model").revision == hub.repos["me/model"].head
    assert ("verification download failed" not in caplog.text) == is_verified


@pytest.mark.parametrize("fault", ["drop", 504])
def test_publish_succeeds_when_only_the_commit_response_is_lost(hub, get_run, fault):
    hub.commit_response_fault = fault
    result = publish(get_run("unsup").folder, "me/model")
    assert result.revision == hub.repos["me/model"].head
    assert len(hub.repos["me/model"].commits) == 2


def test_resolve_model_directory_downloads_an_uncached_model_after_a_probe_timeout(hub, encoder_paths, stall_requests):
    hub.repos["owner/encoder"] = MockRepository(read_directory_contents(encoder_paths["bert"]))
    stall_requests("/api/datasets/")
    assert resolve_model_directory("owner/encoder").name == hub.repos["owner/encoder"].head


def test_encode_loads_the_model_just_published_after_a_probe_timeout(hub, get_run, stall_requests):
    publish(get_run("unsup").folder, "me/model")
    resolve_model_directory("me/model")
    publish(get_run("robust").folder, "me/model", overwrite=True)
    stall_requests("/api/datasets/")
    np.testing.assert_array_equal(encode("me/model", SENTENCES[:3]), encode(get_run("robust").folder, SENTENCES[:3]))
