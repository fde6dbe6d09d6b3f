"""Small random models whose RoPE, layer and tokenizer settings differ from the defaults of transformers 4."""

import copy
import json

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer
from tokenizers.processors import TemplateProcessing

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR_SCALING = {"rope_type": "linear", "factor": 4.0}
YARN_SCALING = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
CORPUS = ["A man is playing a guitar.", "The river runs on.", "Fill in the form, or call us."]


def build_rope_parameters(theta, **scaling):
    return {"rope_type": "default", "rope_theta": theta} | scaling


def build_layer_settings(layer_types, full_scaling=None, sliding_scaling=None):
    parameters = {
        FULL: build_rope_parameters(300.0, **full_scaling or {}),
        SLIDING: build_rope_parameters(20.0, **sliding_scaling or {}),
    }
    return {"rope_parameters": parameters, "layer_types": layer_types}


MODERNBERT = {"model_type": "modernbert", "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 8, "head_dim": 16, "query_pre_attn_scalar": 16}
QWEN = {"model_type": "qwen3", "head_dim": 16}
LEGACY_MODEL_CONFIGS = {
    "modernbert": MODERNBERT | build_layer_settings([FULL, SLIDING] * 2),
    "modernbert-linear": MODERNBERT | build_layer_settings([FULL, SLIDING] * 2, LINEAR_SCALING, LINEAR_SCALING),
    "gemma3": GEMMA | build_layer_settings([SLIDING, FULL] * 2, LINEAR_SCALING),
    "gemma3-bidirectional": GEMMA | build_layer_settings([SLIDING, FULL] * 2) | {"use_bidirectional_attention": True},
    "qwen3": QWEN | {"rope_parameters": build_rope_parameters(300.0)},
    "qwen3-yarn": QWEN | {"rope_parameters": build_rope_parameters(300.0, **YARN_SCALING)},
    "qwen3-sliding": QWEN | {"use_sliding_window": True, "sliding_window": 8, "layer_types": [SLIDING, FULL] * 2},
    "llama-linear": {"model_type": "llama", "rope_parameters": build_rope_parameters(300.0, **LINEAR_SCALING)},
    "gpt-neox": {"model_type": "gpt_neox", "rope_parameters": build_rope_parameters(300.0, partial_rotary_factor=0.5)},
    # transformers 4 cannot express these.
    "modernbert-irregular": MODERNBERT | build_layer_settings([SLIDING, FULL, FULL, SLIDING]),
    "gemma3-sliding-linear": GEMMA | build_layer_settings([SLIDING, FULL] * 2, None, LINEAR_SCALING),
    "qwen3-bidirectional": QWEN | {"is_causal": False},
}


def build_tokenizer(model_type):
    """Return a tokenizer of the architecture's class, configured to append EOS as embedding models do."""
    is_gemma = model_type == "gemma3_text"
    bpe_tokenizer = SentencePieceBPETokenizer() if is_gemma else ByteLevelBPETokenizer()
    special_tokens = ["<pad>", "<bos>", "<eos>", "<unk>", "<mask>", "<turn>"]
    bpe_tokenizer.train_from_iterator(CORPUS, 300, min_frequency=1, special_tokens=special_tokens, show_progress=False)
    bpe = json.loads(bpe_tokenizer.to_str())["model"]
    tokenizer_class = transformers.GemmaTokenizer if is_gemma else transformers.Qwen2Tokenizer
    tokenizer = tokenizer_class(
        vocab=bpe["vocab"],
        merges=[tuple(pair) for pair in bpe["merges"]],
        extra_special_tokens=["<turn>"],
        **{f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")},
    )
    template = TemplateProcessing("<bos> $A <eos>", special_tokens=[("<bos>", 1), ("<eos>", 2)])
    tokenizer.backend_tokenizer.post_processor = template
    return tokenizer


def build_legacy_model(name, checkpoint_directory):
    """Save the checkpoint that `LEGACY_MODEL_CONFIGS[name]` describes, and return it with mean pooling."""
    settings = copy.deepcopy(LEGACY_MODEL_CONFIGS[name])
    tokenizer = build_tokenizer(settings["model_type"])
    tokenizer.save_pretrained(checkpoint_directory)
    settings |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "initializer_range": 0.2}
    settings |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 128}
    settings |= {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    transformers.AutoModel.from_config(config).save_pretrained(checkpoint_directory)
    encoder = Transformer(str(checkpoint_directory), max_seq_length=100)
    return SentenceTransformer(modules=[encoder, Pooling(32, "mean")], device="cpu")
