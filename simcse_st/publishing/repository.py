"""A model repository on the Hub: access checks, overwrite protection and atomic commits."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from pydantic import BaseModel, ValidationError

from simcse_st.errors import SimCSEError, escape_control_characters, format_exception
from simcse_st.hub.responses import find_error_response
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.publishing.model_files import is_converted_model_file, is_model_file
from simcse_st.storage import hash_file

log = logging.getLogger(__name__)

type UploadFiles = Mapping[str, Path | bytes]  # path in the repository -> local path or contents

LEDGER_NAME = "simcse_st.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf", ".pkl")
_MAX_REASON_LENGTH = 300
_MESSAGES_BY_STATUS = {
    401: "the Hub rejected the token (401): run `hf auth login`, or set HF_TOKEN",
    403: "the token has no write access to the repository (403): check the owner's name, and use a write token",
    409: "another operation on the repository is in progress (409): try again",
    412: "the repository received another commit during the upload (412): try again",
    429: "the Hub's rate limit is reached (429): retry in a few minutes",
}


class _PublishedFileManifest(BaseModel):
    """The schema of simcse_st.json. Each commit includes it, so that later edits to published files are detectable."""

    published: dict[str, str]  # path in the repository -> SHA-256


def check_repository_name(repo_id: str) -> None:
    """Raise `SimCSEError` unless `repo_id` has the syntax of a Hub repository id."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise SimCSEError(
            f"{repo_id!r} is not a repository name: use owner/name, with only letters, digits and -_."
        ) from None


def check_token() -> None:
    """Raise `SimCSEError` unless a Hugging Face token is configured. No request is sent."""
    if not get_token():
        raise SimCSEError("publishing requires a Hugging Face token: run `hf auth login`, or set HF_TOKEN")


@contextmanager
def translate_hub_errors(repo_id: str) -> Iterator[None]:
    """Give the block's Hub requests a timeout, and convert their errors to a `SimCSEError` that names `repo_id`."""
    try:
        with enter_hub_scope():
            yield
    except SimCSEError:
        raise
    except Exception as error:  # the exception types depend on which HTTP client huggingface_hub uses
        raise SimCSEError(f"cannot publish to {repo_id}: {_describe_publish_error(error)}") from error


def _describe_publish_error(error: Exception) -> str:
    response = find_error_response(error)
    # The Hub also reports a full quota as a plain 403, with the cause only in the message.
    is_quota_message = response.status_code == 403 and "storage" in response.message.lower()
    if response.error_code == "StorageLimitReached" or is_quota_message:
        return f"the owner's storage quota is reached ({response.message}): free storage, or raise the quota"
    if response.status_code >= 500:
        return f"the Hub returned a server error ({response.status_code}): try again later"
    if reason := _MESSAGES_BY_STATUS.get(response.status_code):
        return f"{reason} (Hub response: {response.message})" if response.message else reason
    if response.status_code or isinstance(error, ValueError):
        # summarize_error would drop the server's explanation, which follows the first line.
        reason = " ".join(str(error).split())
        return escape_control_characters(reason[:_MAX_REASON_LENGTH])
    return f"the connection to the Hub failed ({format_exception(error)}): try again"


@dataclass(frozen=True)
class RepositorySnapshot:
    """A repository at one commit. `commit_files` fails if the repository has changed since then.

    Attributes:
        repo_id: The repository id, with its owner.
        url: The repository's web page.
        revision: The commit hash.
        is_private: Whether the repository is private.
        lfs_digests: Every file's path, with its SHA-256 if it is stored in LFS, and otherwise None.
    """

    repo_id: str
    url: str
    revision: str | None
    is_private: bool
    lfs_digests: dict[str, str | None]

    @classmethod
    def fetch_or_create_repository(cls, repo_id: str, card_text: str, *, public: bool) -> "RepositorySnapshot":
        """Validate the card's metadata and the write access on the Hub, and create the repository if it is missing.

        Args:
            repo_id: The repository id. The Hub adds the owner to a bare name.
            card_text: The model card, of which the Hub validates the front matter.
            public: Whether a new repository is public, and whether an existing public one is accepted.

        Returns:
            The repository at its head commit.
        """
        check_repository_name(repo_id)
        check_token()
        api = HfApi()
        with translate_hub_errors(repo_id):
            RepoCard(card_text, ignore_metadata_errors=True).validate("model")
            url = api.create_repo(repo_id, private=not public, exist_ok=True)  # succeeds for any readable repository
            api.auth_check(url.repo_id, write=True)
        repository = cls._fetch_head(url.repo_id, str(url))
        if not repository.is_private and not public:
            raise SimCSEError(
                f"{url.repo_id} is public: pass --public to publish the model publicly, or use another name"
            )
        return repository

    @classmethod
    def _fetch_head(cls, repo_id: str, url: str) -> "RepositorySnapshot":
        with translate_hub_errors(repo_id):
            model_info = HfApi().model_info(repo_id, files_metadata=True)
        lfs_digests = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in model_info.siblings or ()}
        return cls(repo_id, url, model_info.sha, bool(model_info.private), lfs_digests)

    def require_safe_overwrite(self, model_files: UploadFiles | None, replaced_names: Iterable[str], hint: str) -> None:
        """Check that an upload would destroy no other model and no manual edit.

        Args:
            model_files: The model to upload, or None if it is not trained yet.
            replaced_names: The paths that the upload replaces. Each must be absent, empty or as it was published.
            hint: The end of the error message, which says how to overwrite anyway.

        Raises:
            SimCSEError: The repository contains a different model, or a replaced file that simcse_st did not publish.
        """
        advice = f"use another name, or {hint}"
        has_model = any(name.endswith(_WEIGHT_SUFFIXES) or is_model_file(name) for name in self.lfs_digests)
        if has_model and (model_files is None or not self._contains_model(model_files)):
            raise SimCSEError(f"{self.repo_id} contains another model, or a modified copy of this one: {advice}")
        published_digests = self._fetch_published_digests()
        if published_digests is None:
            raise SimCSEError(f"{LEDGER_NAME} in {self.repo_id} was not written by simcse_st: {advice}")
        for name in replaced_names:
            replaceable_digests = (published_digests.get(name), _compute_digest(b""))
            if name in self.lfs_digests and self._fetch_digest(name) not in replaceable_digests:
                raise SimCSEError(
                    f"{name} in {self.repo_id} was edited manually, or published by an earlier release: {advice}"
                )

    def list_changed_files(self, files: UploadFiles) -> list[str]:
        """Return the paths in `files` that the repository lacks or stores with different contents."""
        return [
            name
            for name, file in files.items()
            if name not in self.lfs_digests or self._fetch_digest(name) != _compute_digest(file)
        ]

    def commit_files(self, model_files: UploadFiles, other_files: UploadFiles, message: str) -> str:
        """Upload files and the ledger in one commit, which also deletes the files of a replaced model.

        Args:
            model_files: The files from which the model loads.
            other_files: The model card, its plot and any ONNX files.
            message: The commit message.

        Returns:
            The new commit hash.
        """
        files = {**model_files, **other_files}
        stale_names = [] if self._contains_model(model_files) else self._list_stale_files(files)
        remaining_names = self.lfs_digests.keys() - stale_names
        published_digests = self._fetch_published_digests() or {}
        digests = {name: digest for name, digest in published_digests.items() if name in remaining_names}
        digests |= {name: _compute_digest(file) for name, file in files.items()}
        files[LEDGER_NAME] = json.dumps(
            _PublishedFileManifest(published=digests).model_dump(), indent=2, sort_keys=True
        ).encode()
        if stale_names:
            log.info("Deleting the previous model's files: %s.", ", ".join(stale_names))
        log.info("Uploading %d files to %s.", len(files), self.repo_id)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [*map(CommitOperationDelete, stale_names)]
        operations += [CommitOperationAdd(name, file) for name, file in files.items()]
        try:
            with translate_hub_errors(self.repo_id):  # not upload_folder, which may make several commits
                commit = HfApi().create_commit(
                    self.repo_id, operations, commit_message=message, parent_commit=self.revision
                )
        except SimCSEError:
            if revision := self._find_applied_commit(files):
                return revision
            raise
        return commit.oid

    def _find_applied_commit(self, files: UploadFiles) -> str | None:
        """Return the head commit if it contains `files`: a commit may succeed although its response times out."""
        with suppress(SimCSEError):
            head = self._fetch_head(self.repo_id, self.url)
            if head.revision != self.revision and not head.list_changed_files(files):
                return head.revision
        return None

    def _list_stale_files(self, new_files: UploadFiles) -> list[str]:
        """List the replaced model's files: those with standard names, and those in the ledger that are unmodified."""
        published_digests = self._fetch_published_digests() or {}

        def is_stale(name: str) -> bool:
            if is_model_file(name) or is_converted_model_file(name):
                return True
            return name in published_digests and self._fetch_digest(name) == published_digests[name]

        return [name for name in self.lfs_digests if name not in new_files and is_stale(name)]

    def _contains_model(self, model_files: UploadFiles) -> bool:
        """Compare the repository with `model_files`. A custom file may be missing, so that a new upload can add it."""
        if set(filter(is_model_file, self.lfs_digests)) != set(filter(is_model_file, model_files)):
            return False
        shared_files = {name: file for name, file in model_files.items() if name in self.lfs_digests}
        return not self.list_changed_files(shared_files)

    def _fetch_published_digests(self) -> dict[str, str] | None:
        """Return the ledger's digests, an empty dict if it is missing, or None if it fails validation."""
        if LEDGER_NAME not in self.lfs_digests:
            return {}
        try:
            return _PublishedFileManifest.model_validate_json(self._download_file(LEDGER_NAME).read_bytes()).published
        except ValidationError:
            return None

    def _fetch_digest(self, name: str) -> str:
        return self.lfs_digests[name] or hash_file(self._download_file(name))

    def _download_file(self, name: str) -> Path:
        with translate_hub_errors(self.repo_id):
            return Path(HfApi().hf_hub_download(self.repo_id, name, revision=self.revision))


def _compute_digest(file: Path | bytes) -> str:
    return hashlib.sha256(file).hexdigest() if isinstance(file, bytes) else hash_file(file)
