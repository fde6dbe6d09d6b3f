"""The `export` and `publish` commands."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simcse_st.choices import StockPooling
from simcse_st.commands.arguments import Location, Model, Positional
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.options import LoadOptions

if TYPE_CHECKING:
    from simcse_st.publishing.upload import PublishResult


def _accept_folder_alias(function: Callable[..., Path]) -> Callable[..., Path]:
    """Accept the documented keyword `folder` as an alias of `out`, without adding a command-line flag for it."""

    @functools.wraps(function)
    def call_with_alias(*args: Any, folder: Location | None = None, **kwargs: Any) -> Path:
        if folder is None:
            return function(*args, **kwargs)
        return function(*args, out=folder, **kwargs)

    return call_with_alias


@enter_hub_scope()
@_accept_folder_alias
def export(
    model: Positional[Model],
    out: Location,
    *,
    onnx: bool = False,
    pooling: StockPooling | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Path:
    """Save a model as standard sentence-transformers modules, so that it loads without simcse_st.

    Args:
        model: A run directory, a model directory or a Hub model id, which may end in @revision.
        out: The output directory. A previous export there is replaced, and no other file is.
        onnx: Add onnx/model.onnx, which runs without PyTorch.
        pooling: Override the model's pooling mode, or the default for a checkpoint without a pooling module.
        query_prompt: Store this prefix for queries and single texts, such as 'query: ' for e5.
        document_prompt: Store this prefix for documents, such as 'passage: '.
        trust_remote_code: Allow the model to run its custom code.
        allow_pickle: Load weights that are stored as a pickle.

    Returns:
        The output directory.
    """
    from simcse_st.publishing.export_directory import export_to_directory

    options = LoadOptions(
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        pooling=pooling,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
    )
    return export_to_directory(model, Path(out), onnx, options)


@enter_hub_scope()
def publish(
    run: Positional[Location],
    repo: Positional[str],
    *,
    public: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    onnx: bool = False,
    trust_remote_code: bool = False,
    card_template: Location | None = None,
    **card_fields: str | Sequence[str],
) -> "PublishResult":
    """Upload a finished run to the Hugging Face Hub, and verify the uploaded model.

    Args:
        run: A run directory, which is not modified.
        repo: The repository, as owner/name.
        public: Publish to a public repository. Without this, a new repository is private and a public one is rejected.
        dry_run: Show the model card and the file list, without network access.
        overwrite: Replace another model in the repository, or a README that was written or edited manually.
        onnx: Add onnx/model.onnx, which runs without PyTorch.
        trust_remote_code: Allow the model to run its custom code.
        card_template: A Jinja template to use instead of model_card_template.md.
        **card_fields: Overrides for the run's authors, description, language, license and data_name.

    Returns:
        The model card, the file sizes and the new commit.
    """
    from simcse_st.publishing import upload

    return upload.publish_run(
        run,
        repo,
        LoadOptions(trust_remote_code=trust_remote_code),
        public=public,
        dry_run=dry_run,
        overwrite=overwrite,
        onnx=onnx,
        card_template=card_template,
        card_fields=card_fields,
    )
