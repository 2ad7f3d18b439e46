"""Ends the background tasks of a component when it closes."""

import asyncio


async def cancel_tasks(*tasks: asyncio.Task[None]) -> None:
    """Returns once every task has ended."""
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
