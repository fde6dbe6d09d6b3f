"""The files that other runtimes read from an export. benchmarks/old_versions.py and runtimes.py run those runtimes."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from factories import HIDDEN_SIZE, REPOSITORY_ROOT, SENTENCES, build_toy_model, read_directory_contents
from legacy_models import LEGACY_MODEL_CONFIGS, LINEAR_SCALING, YARN_SCALING, build_legacy_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from simcse_st import export
from simcse_st.models.loading import load_model
from simcse_st.models.options import LoadOptions
from simcse_st.publishing.export import write_portable_files
from simcse_st.publishing.model_files import is_model_file

TEXTS = [*SENTENCES[:3], " ".join(SENTENCES[:30])]
MODERNBERT_KEYS = {"global_rope_theta": 300.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
GEMMA_KEYS = {"rope_theta": 300.0, "rope_local_base_freq": 20.0, "_sliding_window_pattern": 2, "sliding_window": 8}
# The argument names of each configuration class in transformers 4.57. None: it cannot express the model.
EXPECTED_KEYS = {
    "modernbert": MODERNBERT_KEYS | {"rope_scaling": None},
    "modernbert-linear": MODERNBERT_KEYS | {"rope_scaling": LINEAR_SCALING},
    "gemma3": GEMMA_KEYS | {"rope_scaling": LINEAR_SCALING},
    "gemma3-bidirectional": GEMMA_KEYS | {"rope_scaling": None},
    "qwen3": {"rope_theta": 300.0, "rope_scaling": None},
    "qwen3-yarn": {"rope_theta": 300.0, "rope_scaling": YARN_SCALING},
    "qwen3-sliding": {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8},
    "llama-linear": {"rope_theta": 300.0, "rope_scaling": LINEAR_SCALING},
    "gpt-neox": {"rotary_emb_base": 300.0, "rotary_pct": 0.5},
    "modernbert-irregular": None,
    "gemma3-sliding-linear": None,
    "qwen3-bidirectional": None,
}


def read_json(path):
    return json.loads(path.read_text())


def assert_same_embeddings(model_directory, model):
    actual = SentenceTransformer(str(model_directory), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(actual, model.encode(TEXTS), atol=1e-5)


def assert_idempotent(model_directory):
    expected = read_directory_contents(model_directory)
    write_portable_files(load_model(model_directory, device="cpu"), model_directory)
    assert read_directory_contents(model_directory) == expected


@pytest.mark.parametrize("name", LEGACY_MODEL_CONFIGS)
def test_export_writes_legacy_keys_or_requires_transformers_5(name, tmp_path):
    model = build_legacy_model(name, tmp_path / "checkpoint")
    output_directory = export(model, tmp_path / "export")
    assert_same_embeddings(output_directory, model)
    config = read_json(output_directory / "config.json")
    requirements = read_json(output_directory / "config_sentence_transformers.json").get("requirements")
    encoder_type = read_json(output_directory / "modules.json")[0]["type"]
    expected = EXPECTED_KEYS[name]
    if expected:
        assert {key: config.get(key) for key in expected} == expected
        assert "rope_parameters" not in config
        assert requirements is None
        assert encoder_type == "sentence_transformers.models.Transformer"
    else:
        assert requirements == {"transformers": ">=5"}
        assert encoder_type == "sentence_transformers.base.modules.transformer.Transformer"
    assert (output_directory / "model.safetensors").exists() == (expected is not None and name != "gemma3")
    tokenizer_config = read_json(output_directory / "tokenizer_config.json")
    assert tokenizer_config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokenizer_config["additional_special_tokens"] == ["<turn>"]
    assert "extra_special_tokens" not in tokenizer_config
    assert_idempotent(output_directory)


@pytest.mark.parametrize(
    ("mode", "has_root_weights"),
    [("cls", True), ("mean", True), ("cls_mlp_keep", True), ("mask", False), ("max", False), ("first_last", False)],
)
def test_export_keeps_root_weights_only_for_server_pooling(encoder_paths, mode, has_root_weights, tmp_path):
    model = build_toy_model(encoder_paths["bert"], mode)
    export(model, tmp_path)
    assert bool(list(tmp_path.glob("*.safetensors"))) == has_root_weights
    assert all((tmp_path / name).is_file() for name in ("config.json", "tokenizer.json", "tokenizer_config.json"))
    assert all(is_model_file(name) for name in read_directory_contents(tmp_path) if not name.startswith("."))
    assert_same_embeddings(tmp_path, model)


@pytest.mark.parametrize(
    ("modules", "options", "is_loadable"),
    [
        ([Pooling(HIDDEN_SIZE), Dense(HIDDEN_SIZE, 8), Dense(8, 8, activation_function=None), Normalize()], {}, True),
        ([Pooling(HIDDEN_SIZE), Normalize(), Dense(HIDDEN_SIZE, 8)], {}, False),
        ([Pooling(HIDDEN_SIZE), Dense(HIDDEN_SIZE, 8, activation_function=torch.nn.Softplus())], {}, False),
        ([Pooling(HIDDEN_SIZE), Dense(HIDDEN_SIZE, HIDDEN_SIZE, use_residual=True)], {}, False),
        ([Pooling(HIDDEN_SIZE, ("cls", "mean"))], {}, False),
        ([Pooling(HIDDEN_SIZE, include_prompt=False)], {"prompts": {"query": "q: "}}, False),
        ([Pooling(HIDDEN_SIZE)], {"truncate_dim": 8}, False),
    ],
)
def test_export_is_unloadable_from_root_if_servers_would_skip_a_step(
    encoder_paths, modules, options, is_loadable, tmp_path
):
    model = SentenceTransformer(modules=[Transformer(encoder_paths["bert"]), *modules], device="cpu", **options)
    export(model, tmp_path)
    assert_same_embeddings(tmp_path, model)
    if is_loadable:
        transformers.AutoModel.from_pretrained(tmp_path)
    else:
        with pytest.raises(OSError, match=r"model\.safetensors"):
            transformers.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("run_name", "subdirectory"), [("adapt-run", "0_Transformer"), ("static-run", "0_TokenEmbedding")]
)
def test_write_portable_files_upgrades_a_stored_run(run_name, subdirectory, tmp_path):
    model_directory = shutil.copytree(
        REPOSITORY_ROOT / "tests/fixtures/stored/version-2" / run_name / "model", tmp_path / "model"
    )
    (model_directory / "README.md").unlink()
    model = load_model(model_directory, device="cpu")
    write_portable_files(model, model_directory)
    assert (model_directory / subdirectory / "model.safetensors").is_file()
    assert not (model_directory / "model.safetensors").exists()
    assert not (model_directory / "0_StaticEmbedding").exists()
    assert_same_embeddings(model_directory, model)
    assert_idempotent(model_directory)


def test_export_loads_remote_code_from_the_encoder_subdirectory(encoder_paths, tmp_path):
    checkpoint = shutil.copytree(encoder_paths["bert"], tmp_path / "checkpoint")
    (checkpoint / "modeling_scaled.py").write_text(
        "from transformers import BertModel\n"
        "class ScaledModel(BertModel):\n"
        "    def forward(self, input_ids, attention_mask, **kwargs):\n"
        "        output = super().forward(input_ids, attention_mask)\n"
        "        output.last_hidden_state = 2 * output.last_hidden_state\n"
        "        return output\n"
    )
    config = read_json(checkpoint / "config.json") | {"auto_map": {"AutoModel": "modeling_scaled.ScaledModel"}}
    (checkpoint / "config.json").write_text(json.dumps(config))
    export(checkpoint, tmp_path / "export", pooling="max", trust_remote_code=True)
    assert (tmp_path / "export/0_Transformer/model.safetensors").is_file()
    actual = SentenceTransformer(str(tmp_path / "export"), device="cpu", trust_remote_code=True).encode(TEXTS)
    expected = 2 * load_model(encoder_paths["bert"], LoadOptions(pooling="max"), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
