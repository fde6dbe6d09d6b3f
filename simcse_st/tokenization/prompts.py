"""Prompt lookup, and the [MASK] template of PromptBERT (Jiang et al., 2022)."""

from typing import Any

from tokenizers.processors import TemplateProcessing

from simcse_st.errors import SimCSEError
from simcse_st.tokenization.sequences import TokenFrame

TEMPLATE_PREFIX = 'This sentence of "'
AUGMENTED_TEMPLATE_PREFIX = 'This sentence : "'
TEMPLATE_SUFFIX = '" means'
_PROMPT_NAMES_BY_TASK = {"query": ("query",), "document": ("document", "passage", "corpus")}


def get_prompt(model: Any, task: str | None = None) -> str:
    """Look up the prompt that the stock `encode`, `encode_query` or `encode_document` would use.

    Args:
        model: A `SentenceTransformer`.
        task: "query" or "document". Any other value gives the default prompt.

    Returns:
        The prompt, which may be empty.
    """
    prompt_names = (name for name in _PROMPT_NAMES_BY_TASK.get(task or "", ()) if name in model.prompts)
    prompt_name = next(prompt_names, model.default_prompt_name)
    return model.prompts.get(prompt_name) or ""


def find_document_prompt(model: Any) -> str | None:
    """Find a document prompt under any of its names.

    sentence-transformers gives every model an empty `document` prompt, which shadows `passage` and `corpus`.

    Args:
        model: A `SentenceTransformer`.

    Returns:
        The first such prompt that is not empty, or None.
    """
    for name in _PROMPT_NAMES_BY_TASK["document"]:
        if prompt := model.prompts.get(name):
            return prompt
    return None


def install_template(tokenizer: Any) -> int:
    """Make a tokenizer wrap every text in the [MASK] template, unless it already does.

    Args:
        tokenizer: A fast tokenizer, whose post-processor is replaced in place.

    Returns:
        The number of tokens that follow the mask token.

    Raises:
        SimCSEError: If `tokenizer` has no mask token.
    """
    if tokenizer.mask_token_id is None:
        raise SimCSEError(
            f"tokenizer {type(tokenizer).__name__} has no mask token, which the prompt template requires; "
            "use the robust recipe"
        )
    frame = TokenFrame.from_tokenizer(tokenizer)
    if tokenizer.mask_token_id not in frame.suffix:
        prefix_ids = _encode_text(tokenizer, TEMPLATE_PREFIX)
        suffix_ids = (*_encode_text(tokenizer, TEMPLATE_SUFFIX), tokenizer.mask_token_id, *_encode_text(tokenizer, "."))
        frame = TokenFrame(frame.prefix + prefix_ids, suffix_ids + frame.suffix)
        # The names "opening" and "closing" are stored in tokenizer.json.
        special_tokens = [
            {"id": name, "ids": list(token_ids), "tokens": tokenizer.convert_ids_to_tokens(list(token_ids))}
            for name, token_ids in (("opening", frame.prefix), ("closing", frame.suffix))
        ]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="opening $A closing", pair="opening $A $B closing", special_tokens=special_tokens
        )
    return frame.suffix[::-1].index(tokenizer.mask_token_id)


def build_augmented_frame(tokenizer: Any) -> TokenFrame:
    """Build the template of the augmented view, for a tokenizer that has been passed to `install_template`."""
    frame = TokenFrame.from_tokenizer(tokenizer)
    template_prefix_length = len(_encode_text(tokenizer, TEMPLATE_PREFIX))
    special_ids = frame.prefix[:-template_prefix_length]
    return TokenFrame(special_ids + _encode_text(tokenizer, AUGMENTED_TEMPLATE_PREFIX), frame.suffix)


def _encode_text(tokenizer: Any, text: str) -> tuple[int, ...]:
    return tuple(tokenizer(text, add_special_tokens=False)["input_ids"])
