"""By default transformers swaps layers for compiled code from the Hub, on load and on each train()/eval() call."""

import pytest
import torch
import transformers
from factories import SENTENCES
from sentence_transformers import SentenceTransformer

from simcse_st import encode, train
from simcse_st.packing.packed_model import PackedModel, copy_module_sharing_parameters
from simcse_st.retrieval.rerank import load_reranker

kernels = pytest.importorskip("kernels")


def forbid_kernels(monkeypatch):
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: pytest.fail("kernelize was called"))


def test_loaders_disable_hub_kernels(fast_train_kwargs, encoder_paths, tmp_path, monkeypatch):
    classifier = transformers.BertForSequenceClassification.from_pretrained(encoder_paths["bert"], num_labels=1)
    classifier.save_pretrained(tmp_path / "reranker")
    transformers.AutoTokenizer.from_pretrained(encoder_paths["bert"]).save_pretrained(tmp_path / "reranker")
    forbid_kernels(monkeypatch)
    result = train(**fast_train_kwargs, out=tmp_path / "run")
    assert len(encode(result.folder, SENTENCES[:3])) == 3
    assert len(load_reranker(tmp_path / "reranker").predict([SENTENCES[:2]])) == 1
    assert not any("use_kernels" in path.read_text() for path in result.folder.glob("model/*.json"))


def test_copy_module_sharing_parameters_drops_hub_kernels(encoder_paths, monkeypatch):
    class ZeroKernel(torch.nn.Module):
        def forward(self, inputs):
            return 0 * inputs

    model = SentenceTransformer(encoder_paths["bert"], device="cpu", model_kwargs={"use_kernels": True})
    activation = model[0].model.encoder.layer[0].intermediate.intermediate_act_fn
    inputs = torch.randn(9)
    kernels._internals.layer.layer._replace_forward(activation, ZeroKernel, repo="some/kernel")
    forbid_kernels(monkeypatch)
    PackedModel(model).train()
    assert torch.equal(copy_module_sharing_parameters(activation)(inputs), torch.nn.functional.gelu(inputs))
    assert not activation(inputs).any()
