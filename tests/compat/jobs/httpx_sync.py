import os

import httpx

client = httpx.Client(timeout=None, limits=httpx.Limits(max_connections=1))


def job(seconds, end):
    client.get(f"{os.environ['WEB_URL']}/{seconds}").raise_for_status()
    end()
