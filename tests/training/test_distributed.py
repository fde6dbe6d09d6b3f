"""Data-parallel training under torchrun."""

import socket

import distributed_step
import pytest
import torch
from factories import run_python

from simcse_st import load_run


def test_two_processes_match_single_process_loss_and_gradient(encoder_paths, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    torchrun_options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port]
    encoder_path = encoder_paths["bert"]
    script_arguments = [distributed_step.__file__, encoder_path, tmp_path]
    run_python("-m", "torch.distributed.run", *torchrun_options, *script_arguments, timeout=300)
    for case_index, case in enumerate(distributed_step.CASES):
        expected_loss, expected_gradient = distributed_step.compute_loss_and_gradient(encoder_path, tmp_path, *case)
        losses, gradients = zip(*(torch.load(tmp_path / f"{rank}.pt")[case_index] for rank in (0, 1)), strict=True)
        assert sum(losses).item() / 2 == pytest.approx(expected_loss.item(), rel=1e-4)
        assert torch.equal(*gradients)
        for gradient in gradients:
            assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    assert load_run(tmp_path / "run").processes == 2
