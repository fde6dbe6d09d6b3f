"""Concurrent requests share batches, but not results or errors."""

import asyncio

from simcse_st.server.batching import MAX_BATCH_SIZE, RequestBatcher


def submit_concurrently(requests):
    """Return each request's result or exception, and the batches that were run."""
    batches = []

    def parse_integers(texts):
        batches.append(texts)
        return list(map(int, texts))

    async def submit_requests():
        batcher = RequestBatcher()
        submissions = [batcher.submit_texts(parse_integers, texts) for texts in requests]
        return await asyncio.gather(*submissions, return_exceptions=True)

    return asyncio.run(submit_requests()), batches


def test_concurrent_requests_share_one_batch():
    assert submit_concurrently([["1"], ["2", "3"], ["4"]]) == ([[1], [2, 3], [4]], [["1", "2", "3", "4"]])


def test_large_request_does_not_block_a_small_one():
    numbers = list(range(3 * MAX_BATCH_SIZE))
    results, batches = submit_concurrently([list(map(str, numbers)), ["-1"]])
    assert results == [numbers, [-1]]
    assert list(map(len, batches)) == [MAX_BATCH_SIZE, 1, MAX_BATCH_SIZE, MAX_BATCH_SIZE]


def test_error_reaches_only_the_request_that_caused_it():
    (first, error, last), _ = submit_concurrently([["1"], ["x"], ["3"]])
    assert (first, type(error), last) == ([1], ValueError, [3])


def test_different_functions_do_not_share_a_batch_and_survive_a_cancellation():
    async def submit_requests():
        batcher = RequestBatcher()
        cancelled, *tasks = (
            asyncio.create_task(batcher.submit_texts(function, ["b", "a"])) for function in (list, sorted, list)
        )
        await asyncio.sleep(0)
        cancelled.cancel()
        return await asyncio.gather(*tasks)

    assert asyncio.run(submit_requests()) == [["a", "b"], ["b", "a"]]
