"""The `owner/name@revision` syntax of a Hub model."""

from huggingface_hub.constants import DEFAULT_REVISION
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from simcse_st.errors import SimCSEError, escape_control_characters


def parse_model_id(source: str) -> tuple[str, str]:
    """Split a model source that is not a local path.

    Args:
        source: `owner/name`, optionally followed by `@` and a branch, tag, pull request ref or commit hash.

    Returns:
        The bare model id and the revision, which defaults to `main`.
    """
    model_id, separator, revision = source.partition("@")
    try:
        validate_repo_id(model_id)
    except HFValidationError:
        raise SimCSEError(
            f"model {escape_control_characters(source)} is neither an existing directory nor a valid Hub id"
        ) from None
    # The cache stores a revision as a relative path. Git allows none of these forms in a ref either.
    if separator and (".." in revision or not all(revision.split("/"))):
        raise SimCSEError(f"model {source!r} has an invalid revision={revision!r}: use a branch, tag or commit hash")
    return model_id, revision or DEFAULT_REVISION
