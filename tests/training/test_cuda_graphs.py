"""The graphs path, simulated on a CPU."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock

import graph_recording
import pytest
import torch
from factories import build_toy_model, load_run_weights
from packed_batches import build_training_loop

from simcse_st import train
from simcse_st.kernels.precision import disable_cudnn_attention
from simcse_st.training.fused import cuda_graphs
from simcse_st.training.fused.update import LOSS_SCALE_GROWTH_INTERVAL


@pytest.mark.parametrize("recipe", ["sup-robust", "prompt"])
def test_replayed_run_matches_eager_run_with_dropout(
    fast_train_kwargs, toy_data_directory, tmp_path, monkeypatch, recipe
):
    data_settings = {"train": toy_data_directory / "nli.jsonl", "dev": "none", "test": "none"}
    settings = fast_train_kwargs | data_settings | {"path": "graphs", "warmup": 0.3}
    graph_recording.use_native_dropout(monkeypatch)
    train(recipe, **settings, out=tmp_path / "eager")
    graph_recording.simulate_cuda(monkeypatch)
    run = train(recipe, **settings, out=tmp_path / "replayed").run
    assert (run.code_path, run.code_path_notes) == ("graphs", [])
    torch.testing.assert_close(
        load_run_weights(tmp_path / "replayed"), load_run_weights(tmp_path / "eager"), rtol=0, atol=1e-6
    )


def test_graphs_read_new_inputs_and_draw_new_masks(encoder_paths, monkeypatch):
    graph_recording.simulate_cuda(monkeypatch)

    def compute_losses(on_graph_failure):
        model = build_toy_model(encoder_paths["bert"], dropout=0.1)
        loop = build_training_loop(model, on_graph_failure=on_graph_failure)
        loop.update.is_dry_run.fill_(True)
        (chunk,) = loop.batch.chunks
        second_batch = replace(loop.batch, chunks=[chunk | {"input_ids": chunk["input_ids"].flip(1)}])
        return [loop.train_on_batch(batch)[0] for batch in (loop.batch, second_batch, loop.batch)], loop.cache

    losses, cache = compute_losses(pytest.fail)
    assert losses == compute_losses(None)[0]
    assert len(set(losses)) == 3
    assert len(cache.graphs) == 2  # the encoder's passes, and the update


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        ("overflow", None),
        ("constant masks", "embeddings differ"),
        ("constant learning rate", "updated weights differ"),
        ("host synchronization", "not permitted"),
    ],
)
def test_faulty_graph_is_abandoned_without_changing_the_step(encoder_paths, monkeypatch, fault, expected_reason):
    if fault == "constant masks":  # NumPy's dropout masks are fixed at capture.
        monkeypatch.setattr(graph_recording, "UNCAPTURABLE_OPERATIONS", set())
    graph_recording.simulate_cuda(monkeypatch, native_dropout=fault != "constant masks")

    def train_one_step(on_graph_failure):
        model = build_toy_model(encoder_paths["bert"], dropout=0.3)
        if fault == "host synchronization":
            model[0].model.register_forward_pre_hook(lambda *_: torch.ones(()).item() and None)
        dtype = torch.float16 if fault == "overflow" else torch.float32
        loop = build_training_loop(model, dtype, on_graph_failure=on_graph_failure)
        update = loop.update
        if fault == "overflow":
            update.loss_scale.fill_(2.0**30)
        elif fault == "constant learning rate":
            learning_rates = update.learning_rates
            update_parameters = update._update_parameters

            def update_with_host_learning_rates(*args):
                update.learning_rates = [torch.full((), learning_rate.tolist()) for learning_rate in learning_rates]
                update_parameters(*args)
                update.learning_rates = learning_rates

            update._update_parameters = update_with_host_learning_rates
        loop.train_on_batch(loop.batch)
        optimizer_tensors = [tensor for state in update.optimizer.state.values() for tensor in state.values()]
        return [*model.parameters(), *optimizer_tensors, *update.counter_tensors, torch.get_rng_state()]

    reasons = []
    torch.testing.assert_close(train_one_step(reasons.append), train_one_step(None), rtol=0, atol=1e-6)
    assert [expected_reason in reason for reason in reasons] == ([True] if expected_reason else [])


def test_train_continues_after_late_capture_failure(fast_train_kwargs, tmp_path, monkeypatch):
    capture_count = 0

    def capture_graph(functions, warmup_context):
        nonlocal capture_count
        capture_count += 1
        if capture_count > 1:
            raise torch.OutOfMemoryError("out of memory in capture")
        return functions

    monkeypatch.setattr(cuda_graphs, "create_graph_capturer", lambda device: capture_graph)
    run = train(**fast_train_kwargs, path="graphs", out=tmp_path).run
    assert (run.code_path, run.steps) == ("packed", 6)
    assert "out of memory in capture" in run.code_path_notes[0]


def test_failed_capture_restores_main_stream(encoder_paths, monkeypatch):
    """This uses the real torch.cuda.graph, which stays on its capture stream when `capture_end` fails."""
    main_stream = MagicMock()
    generator = MagicMock()

    class FakeStreamContext:
        current_stream = main_stream

        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.previous_stream = FakeStreamContext.current_stream
            FakeStreamContext.current_stream = self.stream

        def __exit__(self, *exc_info):
            FakeStreamContext.current_stream = self.previous_stream

    for name in ("Stream", "CUDAGraph", "graph_pool_handle", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    torch.cuda.CUDAGraph.return_value.capture_end.side_effect = RuntimeError("capture invalidated")
    monkeypatch.setattr(torch.cuda, "stream", FakeStreamContext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: FakeStreamContext.current_stream)
    monkeypatch.setattr(torch.cuda, "default_generators", {main_stream.device.index: generator})
    monkeypatch.setattr(torch._C, "_host_emptyCache", MagicMock(), raising=False)
    monkeypatch.setattr(cuda_graphs, "create_graph_capturer", cuda_graphs.CudaGraphCapturer)
    reasons = []
    loop = build_training_loop(build_toy_model(encoder_paths["bert"]), on_graph_failure=reasons.append)
    assert min(loop.train_on_batch(loop.batch)) > 0
    assert reasons == ["graph capture failed with RuntimeError: capture invalidated"]
    assert FakeStreamContext.current_stream is main_stream
    generator.graphsafe_set_state.assert_called_once()


def test_fused_step_skips_overflow_and_scales_loss_like_grad_scaler(encoder_paths):
    model = build_toy_model(encoder_paths["bert"])
    loop = build_training_loop(model, torch.float16)
    update = loop.update
    initial_weights = [parameter.clone() for parameter in model.parameters()]
    loop.train_on_batch(loop.batch, loss_factor=1e30)
    assert update.loss_scale == 2**9
    assert all(map(torch.equal, initial_weights, model.parameters()))

    update.growth_tracker.fill_(LOSS_SCALE_GROWTH_INTERVAL - 2)
    for expected_scale in (2**9, 2**10, 2**10):
        loop.train_on_batch(loop.batch)
        assert update.loss_scale == expected_scale
    assert update.skip_counter.counts.tolist() == [1, 0]
    assert not all(map(torch.equal, initial_weights, model.parameters()))


def test_disable_cudnn_attention_lasts_until_last_thread_exits():
    def get_enabled_backends():
        names = ("cudnn", "flash", "mem_efficient", "math")
        return {name for name in names if getattr(torch.backends.cuda, f"{name}_sdp_enabled")()}

    @contextmanager
    def disable_in_thread():
        has_entered = threading.Event()
        should_exit = threading.Event()

        def hold_context_open():
            with disable_cudnn_attention(torch.device("cuda")):
                has_entered.set()
                should_exit.wait()

        thread = threading.Thread(target=hold_context_open)
        thread.start()
        has_entered.wait()
        yield
        should_exit.set()
        thread.join()

    initial_backends = get_enabled_backends()
    first_context = disable_in_thread()
    second_context = disable_in_thread()
    first_context.__enter__()
    second_context.__enter__()
    first_context.__exit__(None, None, None)
    restricted_backends = get_enabled_backends()
    second_context.__exit__(None, None, None)
    assert restricted_backends == {"flash", "mem_efficient", "math"}
    assert get_enabled_backends() == initial_backends == restricted_backends | {"cudnn"}
