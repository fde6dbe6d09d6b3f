"""The limit on long documents in an index whose model `adapt` or `static` trained on short texts."""

from collections.abc import Sequence

from simcse_st.errors import SimCSEError

LONG_TEXT_LENGTH = 600  # characters, or about 100 words
MAX_LONG_TEXT_SHARE = 1 / 3


def count_long_texts(texts: Sequence[str]) -> int:
    """Count the texts of more than `LONG_TEXT_LENGTH` characters."""
    return sum(len(text) > LONG_TEXT_LENGTH for text in texts)


def require_short_texts(long_count: int, total_count: int) -> None:
    """Raise SimCSEError if an index of a short-text model would contain too many long texts.

    Args:
        long_count: The number of long texts that the index would contain.
        total_count: The number of all its texts.
    """
    if long_count > MAX_LONG_TEXT_SHARE * total_count:
        raise SimCSEError(
            f"{long_count:,} of the index's {total_count:,} texts would be over {LONG_TEXT_LENGTH} characters long, "
            "and a model from `adapt` or `static` is worse than its base model at document retrieval: index them "
            "with the base model, in a new --out or with --overwrite"
        )
