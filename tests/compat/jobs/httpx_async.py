import os

import httpx

client = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=1))


async def job(seconds, end):
    (await client.get(f"{os.environ['WEB_URL']}/{seconds}")).raise_for_status()
    end()
