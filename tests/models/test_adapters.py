"""Merged LoRA models, compared with the unmerged adapter that sentence-transformers loads."""

import json
import shutil
import tempfile

import numpy as np
import pytest
import torch
import transformers
from checkpoint_edits import EDITED_WEIGHT_NAME, WEIGHT_TRANSFORMS, edit_weights, save_model
from factories import SENTENCES, read_directory_contents
from loopback_hub import MockRepository
from sentence_models import build_sentence_model, save_decoder
from sentence_transformers import SentenceTransformer

from simcse_st import SimCSEError, train
from simcse_st.models import adapters
from simcse_st.models.fingerprint import Fingerprint
from simcse_st.models.loading import load_base_model, load_encoder, load_model
from simcse_st.models.options import LoadOptions

TEXTS = SENTENCES[:4]


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.fixture
def base_directory(encoder_paths, tmp_path):
    return shutil.copytree(encoder_paths["bert"], tmp_path / "private-base")


def build_lora_model(peft, base_directory, **options):
    model = build_sentence_model(str(base_directory))
    options = {"target_modules": ["query", "value"]} | options
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, **options))
    return model


@pytest.fixture
def adapter_directory(peft, base_directory, tmp_path):
    return save_model(build_lora_model(peft, base_directory), tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"target_modules": ["word_embeddings", "key"]}, {"modules_to_save": ["intermediate"]}],
    ids=str,
)
def test_load_model_merges_the_adapter(peft, base_directory, tmp_path, options):
    unmerged_model = build_lora_model(peft, base_directory, **options)
    for parameter in unmerged_model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    directory = save_model(unmerged_model, tmp_path / "adapter")
    original_files = read_directory_contents(directory)
    model = load_model(directory)
    base_model = load_model(base_directory)
    np.testing.assert_allclose(model.encode(TEXTS), unmerged_model.encode(TEXTS), atol=1e-4)
    assert np.abs(model.encode(TEXTS) - base_model.encode(TEXTS)).max() > 0.01
    assert model.state_dict().keys() == base_model.state_dict().keys()
    assert read_directory_contents(directory) == original_files


def test_load_base_model_merges_a_bare_causal_lm_adapter(peft, encoder_paths, tmp_path):
    base_directory = save_decoder("llama", encoder_paths["roberta"], tmp_path / "base", tie_word_embeddings=True)
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    unmerged_model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base_directory), config
    ).eval()
    unmerged_model.save_pretrained(tmp_path / "adapter")  # with no config.json and no tokenizer
    model = load_base_model(tmp_path / "adapter", dropout=0.25)
    hidden_states = unmerged_model(
        **model.tokenizer(TEXTS[0], return_tensors="pt"), output_hidden_states=True
    ).hidden_states
    np.testing.assert_allclose(model.encode(TEXTS[0]), hidden_states[-1][0, -1].detach(), atol=1e-4)
    assert model[0].config.attention_dropout == 0.25


def test_train_exports_a_merged_model(adapter_directory, base_directory, fast_train_kwargs, tmp_path):
    initial_weights = load_encoder(str(adapter_directory)).model.state_dict()
    settings = {"base_model": adapter_directory, "dev": "none", "test": "none", "max_steps": 2}
    result = train("robust", **fast_train_kwargs | settings, out=tmp_path / "run")
    files = read_directory_contents(result.folder)
    assert not any("adapter_" in name for name in files)
    for path in (base_directory.name, str(tmp_path), tempfile.gettempdir() + "/tmp"):
        assert path.encode() not in b"".join(files.values())
    shutil.rmtree(base_directory)
    trained_weights = SentenceTransformer(result.model_path)[0].model.state_dict()
    for name in (EDITED_WEIGHT_NAME, "encoder.layer.0.attention.self.query.weight"):
        assert 0 < (trained_weights[name] - initial_weights[name]).abs().max() < 0.01


def test_fingerprint_accepts_the_unmerged_model(adapter_directory, base_directory):
    serialized_fingerprint = Fingerprint.from_model(SentenceTransformer(str(adapter_directory))).model_dump_json()
    stored_fingerprint = Fingerprint.model_validate_json(serialized_fingerprint)
    assert stored_fingerprint.find_mismatch(Fingerprint.from_model(load_model(adapter_directory))) is None
    assert stored_fingerprint.find_mismatch(Fingerprint.from_model(load_model(base_directory))) == "weights"


def test_copy_with_merged_adapters_leaves_the_original(peft, base_directory):
    unmerged_model = build_lora_model(peft, base_directory)
    merged_model = adapters.copy_with_merged_adapters(unmerged_model)
    np.testing.assert_allclose(merged_model.encode(TEXTS), unmerged_model.encode(TEXTS), atol=1e-4)
    assert any("lora" in name for name in unmerged_model.state_dict())
    assert not any("lora" in name for name in merged_model.state_dict())


def set_base_model_name(adapter_directory, name):
    path = adapter_directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(name)}))


def test_load_model_downloads_the_base(hub, adapter_directory, base_directory):
    expected = load_model(adapter_directory).encode(TEXTS)
    set_base_model_name(adapter_directory, "me/base")
    hub.repos |= {
        "me/base": MockRepository(read_directory_contents(base_directory)),
        "me/adapter": MockRepository(read_directory_contents(adapter_directory)),
    }
    np.testing.assert_array_equal(load_model("me/adapter").encode(TEXTS), expected)


@pytest.mark.parametrize("pickled_component", ["base", "adapter"])
def test_load_model_requires_allow_pickle(adapter_directory, base_directory, pickled_component):
    expected = load_model(adapter_directory).encode(TEXTS)
    safetensors_path, pickle_name = {
        "base": (base_directory / "model.safetensors", "pytorch_model.bin"),
        "adapter": (adapter_directory / "adapter_model.safetensors", "adapter_model.bin"),
    }[pickled_component]
    torch.save(
        transformers.modeling_utils.load_state_dict(str(safetensors_path)), safetensors_path.with_name(pickle_name)
    )
    safetensors_path.unlink()
    with pytest.raises(SimCSEError, match="--allow-pickle"):
        load_model(adapter_directory)
    np.testing.assert_array_equal(load_model(adapter_directory, LoadOptions(allow_pickle=True)).encode(TEXTS), expected)


def test_load_model_requires_trust_remote_code_for_base_model(adapter_directory, base_directory):
    config = json.loads((base_directory / "config.json").read_text())
    remote_code_config = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
    }
    (base_directory / "config.json").write_text(json.dumps(config | remote_code_config))
    with pytest.raises(SimCSEError, match="--trust-remote-code"):
        load_model(adapter_directory)


def test_load_model_rejects_an_incomplete_adapter_or_base(adapter_directory, base_directory, tmp_path):
    edit_weights(base_directory, WEIGHT_TRANSFORMS["removed"])
    with pytest.raises(SimCSEError, match=EDITED_WEIGHT_NAME):
        load_model(adapter_directory)
    (adapter_directory / "adapter_model.safetensors").rename(adapter_directory / "model.safetensors")
    edit_weights(
        adapter_directory, lambda tensors: {name: tensor for name, tensor in tensors.items() if "lora_B" not in name}
    )
    (adapter_directory / "model.safetensors").rename(adapter_directory / "adapter_model.safetensors")
    with pytest.raises(SimCSEError, match="lora_B"):
        load_model(adapter_directory)
    for name, expected in (
        (adapter_directory, "also an adapter"),
        (tmp_path / "moved", "base_model_name_or_path=.*moved"),
    ):
        set_base_model_name(adapter_directory, name)
        with pytest.raises(SimCSEError, match=expected):
            load_model(adapter_directory)


def test_load_model_without_peft_names_the_install_command(encoder_paths, tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": encoder_paths["bert"]}))
    monkeypatch.setattr(adapters, "find_spec", lambda name: None)
    for load_function in (load_model, load_base_model):
        with pytest.raises(SimCSEError, match=r"^.*`pip install peft`$"):
            load_function(tmp_path)
