"""The reader actor: sends jobs to the executors, and determines the order of their results."""

from collections.abc import AsyncIterable
from contextlib import ExitStack, nullcontext

import anyio

from actors.messages import ExecuteRequest, Receiver, Sender, send_message
from actors.shutdown import Shutdown


async def run_reader[Job, Result](
    jobs: AsyncIterable[Job],
    executors: Sender[ExecuteRequest[Job, Result]],
    writer: Sender[Receiver[Result]],
    shutdown: Shutdown,
    *,
    is_ordered: bool,
    buffer_size: int,
    cleanup: ExitStack,
) -> None:
    """Send each of `jobs` to `executors`, until `jobs` ends or `shutdown` drains.

    The writer empties one result channel after another. If `is_ordered`, each job has its own
    channel, so results keep the order of `jobs`. Otherwise all jobs share one, of `buffer_size`.
    `cleanup` receives the channel ends of a cancelled send, which another actor may already be using.
    """
    is_waiting_for_input = False

    async def open_result_channel(size: int) -> Sender[Result]:
        sender: Sender[Result]
        sender, receiver = anyio.create_memory_object_stream(size)
        try:
            await send_message(writer, receiver)
        except BaseException:
            cleanup.push(sender)
            cleanup.push(receiver)
            raise
        return sender

    async def submit_job(job: Job, results: Sender[Result]) -> None:
        try:
            await send_message(executors, ExecuteRequest(job, results))
        except BaseException:
            cleanup.push(results)
            raise

    async def read_jobs() -> None:
        nonlocal is_waiting_for_input
        with nullcontext() if is_ordered else await open_result_channel(buffer_size) as shared_results:
            job_iterator = aiter(jobs)
            while not shutdown.draining.is_set():
                is_waiting_for_input = True
                try:
                    job = await anext(job_iterator)
                except StopAsyncIteration:
                    break
                is_waiting_for_input = False
                await submit_job(
                    job, shared_results.clone() if shared_results else await open_result_channel(1)
                )
        reader_tasks.cancel_scope.cancel()

    with executors, writer:
        async with anyio.create_task_group() as reader_tasks:
            reader_tasks.start_soon(read_jobs)
            await shutdown.draining.wait()
            # A send is never interrupted by a drain: it completes, and the executor skips the job.
            if is_waiting_for_input:
                reader_tasks.cancel_scope.cancel()
