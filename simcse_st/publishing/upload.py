"""Upload of a finished run to the Hub in one commit. The embeddings are verified before and after the upload."""

import logging
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData
from huggingface_hub.constants import DEFAULT_REVISION

from simcse_st.choices import CARD_FIELDS
from simcse_st.errors import SimCSEError, summarize_error
from simcse_st.hub.scope import get_pinned_commits
from simcse_st.models.loading import load_model
from simcse_st.models.options import LoadOptions
from simcse_st.models.probes import require_same_embeddings
from simcse_st.models.sources import resolve_model_directory
from simcse_st.publishing.model_card import CARD_NAME, PLOT_NAME, read_card_template, render_card_files
from simcse_st.publishing.onnx import require_onnx, write_onnx
from simcse_st.publishing.repository import (
    RepositorySnapshot,
    UploadFiles,
    check_repository_name,
    check_token,
    translate_hub_errors,
)
from simcse_st.publishing.staging import list_files, select_model_files, stage_model
from simcse_st.recipes import Recipe, make_recipe
from simcse_st.runs import Run, is_finished, load_run
from simcse_st.storage.paths import expand_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishResult:
    """The result of `publish`.

    Attributes:
        card: The Markdown text of the model card.
        files: The size in bytes of each file, by its path in the repository.
        url: The repository's web page, or None after a dry run.
        revision: The new commit hash, or None after a dry run.
        private: Whether the repository is private, or None after a dry run.
    """

    card: str
    files: dict[str, int]
    url: str | None = None
    revision: str | None = None
    private: bool | None = None


def check_push_to_hub(recipe: Recipe, run_directory: Path) -> None:
    """Check before training that `--push-to-hub` can succeed, and create the repository if it is missing.

    Args:
        recipe: A recipe whose `push_to_hub` is set.
        run_directory: The run's output directory.

    Raises:
        SimCSEError: The card metadata or the token is invalid, or the upload would overwrite other work.
    """
    assert recipe.push_to_hub
    metadata = ModelCardData(language=list(recipe.language) or None, license=recipe.license).to_yaml("\n")
    repository = RepositorySnapshot.fetch_or_create_repository(
        recipe.push_to_hub, f"---\n{metadata}\n---\n", public=recipe.public
    )
    # --resume on a finished run pushes its existing model. In any other case the model's files are not known yet.
    model_files = select_model_files(run_directory) if is_finished(run_directory) and not recipe.overwrite else None
    hint = "train without --push-to-hub, and then run `simcse-st publish RUN REPO --overwrite`"
    repository.require_safe_overwrite(model_files, [CARD_NAME, PLOT_NAME], hint)


def publish_run(
    run_directory: str | Path,
    repo_id: str,
    options: LoadOptions,
    *,
    public: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    onnx: bool = False,
    card_template: str | Path | None = None,
    card_fields: Mapping[str, Any] = {},
) -> PublishResult:
    """Stage a run's model, render its card, upload both in one commit, and verify the uploaded model.

    Args:
        run_directory: A finished run, which is not modified.
        repo_id: The target repository.
        options: Whether the model's custom code may run.
        public: Whether a new repository is public, and whether an existing public one is accepted.
        dry_run: Stop before the first network request.
        overwrite: Replace another model or a manually edited file in the repository.
        onnx: Add `onnx/model.onnx`.
        card_template: The path of a Jinja template that overrides the run's.
        card_fields: Overrides for the run's settings. Each name must be in `CARD_FIELDS`.

    Returns:
        The card, the file sizes and the new commit.
    """
    for name, value in card_fields.items():
        if name not in CARD_FIELDS:
            raise SimCSEError(f"publish does not accept {name}={value!r}: the card fields are {', '.join(CARD_FIELDS)}")
    record = load_run(run_directory)
    check_repository_name(repo_id)
    if not dry_run:
        check_token()
    if onnx:
        require_onnx()
    validated_recipe = make_recipe(**card_fields)
    record.settings |= {name: getattr(validated_recipe, name) for name in card_fields}
    if card_template:
        record.card_template = read_card_template(card_template)

    card_files = render_card_files(record, repo_id)
    with tempfile.TemporaryDirectory() as staging_directory, tempfile.TemporaryDirectory() as onnx_directory:
        model = stage_model(expand_path(run_directory), record, Path(staging_directory), options)
        if onnx:
            write_onnx(model, Path(onnx_directory))
        model_files = list_files(Path(staging_directory))
        onnx_files = list_files(Path(onnx_directory))
        card_text = card_files[CARD_NAME].decode()
        if dry_run:
            return PublishResult(card_text, _get_file_sizes({**model_files, **onnx_files, **card_files}))

        repository = RepositorySnapshot.fetch_or_create_repository(repo_id, card_text, public=public)
        card_files = render_card_files(record, repository.repo_id)  # the Hub adds the owner to a bare name
        other_files: UploadFiles = {**onnx_files, **card_files}
        all_files = {**model_files, **other_files}
        if not overwrite:
            changed_names = repository.list_changed_files(all_files)
            repository.require_safe_overwrite(model_files, changed_names, "pass --overwrite to replace it")
        revision = repository.commit_files(model_files, other_files, f"Publish a model of the {record.recipe} recipe")
        file_sizes = _get_file_sizes(all_files)
    _verify_upload(repository.repo_id, revision, record, options)
    if public and repository.is_private:
        log.info("%s is private, and --public does not change an existing repository; use its settings page.", repo_id)
    return PublishResult(card_files[CARD_NAME].decode(), file_sizes, repository.url, revision, repository.is_private)


def _verify_upload(repo_id: str, revision: str, record: Run, options: LoadOptions) -> None:
    """Load the new commit from the Hub. The commit exists, so only wrong embeddings are an error, not a timeout."""
    get_pinned_commits().pop((repo_id, DEFAULT_REVISION), None)
    # This updates the cache's `main`, which a load falls back to when the Hub is slow.
    with suppress(SimCSEError), translate_hub_errors(repo_id):
        HfApi().resolve_revision(repo_id)
    try:
        directory = resolve_model_directory(repo_id, options.copy_permissions(revision))
    except SimCSEError as error:
        reason = summarize_error(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        log.warning("%s@%s is published, but the verification download failed: %s", repo_id, revision, reason)
        return
    model = load_model(directory, options, device="cpu")
    require_same_embeddings(model, record.probe_vectors, f"{repo_id} at revision {revision}")


def _get_file_sizes(files: UploadFiles) -> dict[str, int]:
    return {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}
