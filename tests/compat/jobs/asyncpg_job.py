import os

import asyncpg


async def job(seconds, end):
    connection = await asyncpg.connect(os.environ["DATABASE_URL"])
    try:
        await connection.execute("SELECT pg_sleep($1)", seconds)
        end()
    finally:
        await connection.close()
