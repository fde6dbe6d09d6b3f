"""The Hub state of one command. This module imports no library, so that `--help` can import the commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type PinnedCommits = dict[tuple[str, str], str]  # (model id, revision) -> commit hash

_pinned_commits: ContextVar[PinnedCommits] = ContextVar("pinned_commits")
_active_scopes: set[object] = set()  # process-wide, since the Hub client sends requests from worker threads


@contextmanager
def enter_hub_scope() -> Iterator[None]:
    """Resolve each model revision once, and give each Hub request a timeout, until the block or function exits.

    A nested scope shares the pinned commits of the outer one. Each thread has its own, and none outlives its scope,
    so the next command of a long-lived process sees newer commits.
    """
    context_token = _pinned_commits.set(get_pinned_commits())
    scope_key = object()
    _active_scopes.add(scope_key)
    try:
        yield
    finally:
        _active_scopes.remove(scope_key)
        _pinned_commits.reset(context_token)


def get_pinned_commits() -> PinnedCommits:
    """Get the commits that the current scope has resolved.

    Returns:
        The scope's mutable mapping, or a new empty one outside a scope.
    """
    return _pinned_commits.get({})


def has_active_scope() -> bool:
    """Return whether any thread is inside `enter_hub_scope`."""
    return bool(_active_scopes)
