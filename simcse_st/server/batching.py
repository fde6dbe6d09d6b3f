"""Dynamic batching: the requests that arrive during one forward pass share the next."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

MAX_BATCH_SIZE = 64  # texts; a larger batch is no faster on a CPU, and delays the other requests

type BatchFunction[Result] = Callable[[list[str]], Sequence[Result]]


@dataclass(frozen=True)
class _Job:
    function: BatchFunction[Any]
    texts: Sequence[str]
    future: asyncio.Future[list[Any]]


class RequestBatcher:
    """Runs batch functions on one worker thread, oldest job first. It never waits for a batch to fill."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._pending_jobs: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None

    async def submit_texts[Result](self, function: BatchFunction[Result], texts: Sequence[str]) -> list[Result]:
        """Compute `function(texts)`, in batches that are shared with other callers of an equal function.

        Args:
            function: Returns one result for each text, which does not depend on the other texts.
            texts: Any number of texts. They are queued one batch at a time, so they do not block smaller requests.

        Returns:
            The results, in order.
        """
        results: list[Result] = []
        for start in range(0, len(texts), MAX_BATCH_SIZE):
            job = _Job(function, texts[start : start + MAX_BATCH_SIZE], asyncio.get_running_loop().create_future())
            self._pending_jobs.append(job)
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._run_pending_jobs())
            results += await asyncio.shield(job.future)  # the worker cannot complete a cancelled future
        return results

    async def _run_pending_jobs(self) -> None:
        while self._pending_jobs:
            await self._run_batch(self._take_batch())

    def _take_batch(self) -> list[_Job]:
        function = self._pending_jobs[0].function
        batch = []
        remaining_jobs = []
        text_count = 0
        for job in self._pending_jobs:
            if job.function == function and text_count + len(job.texts) <= MAX_BATCH_SIZE:
                batch.append(job)
                text_count += len(job.texts)
            else:
                remaining_jobs.append(job)
        self._pending_jobs = remaining_jobs
        return batch

    async def _run_batch(self, jobs: list[_Job]) -> None:
        texts = [text for job in jobs for text in job.texts]
        try:
            results = iter(await asyncio.wrap_future(self._executor.submit(jobs[0].function, texts)))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
                return
            for job in jobs:  # one request's input must not fail the others
                await self._run_batch([job])
            return
        for job in jobs:
            job.future.set_result(list(islice(results, len(job.texts))))
