"""A file's index, for what no public call shows: what a copy of it would lose."""

import asyncio

import asyncio_tensors as at


def index_of(source):
    async def read():
        async with at.open_archive(source) as archive:
            return archive._opened().index

    return asyncio.run(read())
