"""Encoders with the shapes of published models and random weights, which take the same time as trained ones."""

from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

ModelName = Literal["minilm", "bert", "modernbert", "qwen3", "mpnet", "xlmr", "gemma3"]

_SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 101, "eos_token_id": 102}
# The model type and the settings of all-MiniLM-L6-v2, bert-base, ModernBERT-base, Qwen3-Embedding-0.6B, mpnet-base,
# xlm-roberta-base and EmbeddingGemma, where they differ from transformers' defaults.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "minilm": ("bert", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "bert": ("bert", {"num_hidden_layers": 12}),
    "modernbert": ("modernbert", {"num_hidden_layers": 22, "cls_token_id": 101, "sep_token_id": 102, **_SPECIAL_IDS}),
    "qwen3": (
        "qwen3",
        {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151_669}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    ),
    "mpnet": ("mpnet", {"num_hidden_layers": 12, "max_position_embeddings": 514}),
    "xlmr": ("xlm-roberta", {"num_hidden_layers": 12, "max_position_embeddings": 514, "vocab_size": 250_002}),
    "gemma3": (
        "gemma3_text",
        {"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 24, "vocab_size": 262_144}
        | {
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "sliding_window": 512,
            "use_bidirectional_attention": True,
        },
    ),
}
# Fewer layers, with a similar amount of arithmetic in each model. ModernBERT repeats a pattern of three.
REDUCED_LAYER_COUNTS = {"minilm": 6, "bert": 2, "modernbert": 3, "qwen3": 2, "mpnet": 2, "xlmr": 2, "gemma3": 6}


def save_encoder(name: ModelName, tokenizer_name: str, directory: Path, *, is_reduced: bool, **overrides: Any) -> Path:
    """Save an encoder with a tokenizer. A reduced one has fewer layers, and only that tokenizer's vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    model_type, settings = CONFIGS[name]
    if is_reduced:
        settings = settings | {"num_hidden_layers": REDUCED_LAYER_COUNTS[name], "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    transformers.AutoModel.from_config(config).save_pretrained(directory / name)
    tokenizer.save_pretrained(directory / name)
    return directory / name


def load_encoder(path: Path, max_length: int) -> SentenceTransformer:
    """Load an encoder in fp32, with the pooling of the published embedding models."""
    # transformers would otherwise fetch kernels from the Hub on a GPU.
    encoder = Transformer(str(path), max_seq_length=max_length, model_kwargs={"use_kernels": False})
    pooling = Pooling(encoder.get_embedding_dimension(), "lasttoken" if path.name == "qwen3" else "mean")
    model = SentenceTransformer(modules=[encoder, pooling])
    model.model_card_data.generate_widget_examples = False
    model.model_card_data.local_files_only = True
    return model
