"""The keys of config.json and tokenizer_config.json that transformers 4 and text-embeddings-inference read.

Both ignore the keys that transformers 5 writes instead, and fall back to defaults without an error.
"""

import copy
from typing import Any

from transformers import PreTrainedConfig

_FULL_ATTENTION = "full_attention"
_SLIDING_ATTENTION = "sliding_attention"
# model_type -> the keys of the RoPE base in full-attention layers and in sliding-window layers.
_THETA_KEYS = {
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "gpt_neox": ("rotary_emb_base", "rotary_emb_base"),
}
# model_type -> the key of the interval between full-attention layers, for readers that ignore `layer_types`.
_INTERVAL_KEYS = {"modernbert": "global_attn_every_n_layers", "gemma3_text": "sliding_window_pattern"}


def build_legacy_config(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Express a model's RoPE parameters and layer types in the keys of transformers 4.

    Args:
        config: The encoder's configuration.

    Returns:
        The keys that replace `rope_parameters` in config.json, or None if transformers 4 cannot express `config`.
    """
    config_dict = config.to_dict()
    if config_dict.get("is_causal") is False:  # transformers 4 applies a decoder's causal mask regardless
        return None
    legacy_keys = _build_rope_keys(config_dict)
    new_keys = ["rope_parameters"]
    if interval_key := _INTERVAL_KEYS.get(config.model_type):
        legacy_keys[interval_key] = _compute_full_attention_interval(config_dict["layer_types"])
        new_keys.append("layer_types")
    if not legacy_keys:
        return legacy_keys
    # transformers 5 converts old files, so a round trip detects values and architectures that these keys miss.
    legacy_config = {key: config_dict[key] for key in config_dict.keys() - new_keys} | legacy_keys
    restored_dict = type(config).from_dict(copy.deepcopy(legacy_config)).to_dict()  # it mutates `rope_scaling`
    if any(_drop_type_alias(restored_dict.get(key)) != _drop_type_alias(config_dict.get(key)) for key in new_keys):
        return None
    if "sliding_window_pattern" in legacy_keys:  # transformers 4.57 saves it under this name
        legacy_keys["_sliding_window_pattern"] = legacy_keys.pop("sliding_window_pattern")
    return legacy_keys


def _build_rope_keys(config_dict: dict[str, Any]) -> dict[str, Any]:
    parameters = config_dict.get("rope_parameters") or {}
    scaling = dict(parameters.get(_FULL_ATTENTION) or parameters)
    if "rope_theta" not in scaling:
        return {"rope_scaling": parameters} if parameters else {}
    full_key, sliding_key = _THETA_KEYS.get(config_dict["model_type"], ("rope_theta", "rope_theta"))
    rope_keys = {sliding_key: (parameters.get(_SLIDING_ATTENTION) or scaling)["rope_theta"]}
    rope_keys[full_key] = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        factor_key = "rotary_pct" if config_dict["model_type"] == "gpt_neox" else "partial_rotary_factor"
        rope_keys[factor_key] = scaling.pop("partial_rotary_factor")
    if _drop_type_alias(scaling) != {"rope_type": "default"}:
        rope_keys["rope_scaling"] = dict(sorted(scaling.items()))  # the same bytes from either form of config.json
    return rope_keys


def _compute_full_attention_interval(layer_types: list[str]) -> int:
    """Return the number of layers in one period: the first run of sliding-window layers, plus one."""
    period = layer_types[1:] if layer_types[:1] == [_FULL_ATTENTION] else layer_types
    return [*period, _FULL_ATTENTION].index(_FULL_ATTENTION) + 1


def _drop_type_alias(value: Any) -> Any:
    """Remove `type`, the former name of `rope_type`, at any depth."""
    if not isinstance(value, dict):
        return value
    return {key: _drop_type_alias(item) for key, item in value.items() if key != "type"}


def build_legacy_tokenizer_config(config: dict[str, Any], tokenizer_json: dict[str, Any]) -> dict[str, Any]:
    """Make every version of transformers use tokenizer.json unchanged.

    Args:
        config: The contents of tokenizer_config.json.
        tokenizer_json: The contents of tokenizer.json.

    Returns:
        The new contents of tokenizer_config.json.
    """
    config = dict(config)
    # A model-specific class rebuilds the post-processor from its defaults, which drops a template or a final EOS.
    if "auto_map" not in config:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # transformers 4 overwrites the pre-tokenizer's value with this one, whose default is False.
    pre_tokenizer = tokenizer_json.get("pre_tokenizer") or {}
    if "add_prefix_space" in pre_tokenizer:
        config["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    # In transformers 4, `extra_special_tokens` must be a dict.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
