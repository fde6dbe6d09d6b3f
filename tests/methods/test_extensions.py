"""--lora-rank and --matryoshka-dimensions in the recipes that fine-tune an encoder."""

import pytest
import torch
from factories import SENTENCES, build_toy_model
from safetensors.torch import load_file

import simcse_st
from simcse_st.errors import SimCSEError
from simcse_st.losses.simcse import SimCSELoss
from simcse_st.methods.extensions import wrap_matryoshka_loss


def test_lora_export_changes_only_linear_weights_by_a_low_rank_matrix(fast_train_kwargs, toy_data_directory, tmp_path):
    options = {"train": toy_data_directory / "nli.jsonl", "dev": "none", "test": "none", "pooling": "mean"}
    options |= {"lora_rank": 2, "matryoshka_dimensions": [8], "max_steps": 2}
    result = simcse_st.train("sup", **fast_train_kwargs | options, out=tmp_path / "run")
    base_weights = load_file(f"{fast_train_kwargs['base_model']}/model.safetensors")
    updates = {
        name: weight - base_weights[name]
        for name, weight in load_file(f"{result.model_path}/model.safetensors").items()
    }
    changed_names = [name for name, update in updates.items() if update.any()]
    assert len(changed_names) == 12  # six linear layers in each of two blocks
    assert {int(torch.linalg.matrix_rank(updates[name], atol=1e-6)) for name in changed_names} == {2}
    assert "| Matryoshka dimensions | 8 |" in (result.folder / "model/README.md").read_text()


def test_matryoshka_loss_sums_the_loss_over_prefixes(encoder_paths):
    model = build_toy_model(encoder_paths["bert"], "mean")
    columns = [SENTENCES[:4], SENTENCES[4:8]]
    anchors, positives = (model.encode(texts, convert_to_tensor=True) for texts in columns)
    expected = sum(
        torch.nn.functional.cross_entropy(
            20 * model.similarity(anchors[:, :size], positives[:, :size]), torch.arange(4)
        )
        for size in (32, 8)
    )
    actual = wrap_matryoshka_loss(model, SimCSELoss(model), [8])([model.preprocess(texts) for texts in columns], None)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)


def test_matryoshka_refuses_a_head_that_the_export_drops(encoder_paths):
    model = build_toy_model(encoder_paths["bert"], "cls_mlp")
    with pytest.raises(SimCSEError, match=r"--matryoshka-dimensions 8 .* --head none"):
        wrap_matryoshka_loss(model, SimCSELoss(model), [8])
