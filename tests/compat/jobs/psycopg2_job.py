import os

import psycopg2


def job(seconds, end):
    """In the worker, nothing can end the query, so it has a limit of its own."""
    options = "-c statement_timeout=3s"
    cursor = psycopg2.connect(os.environ["DATABASE_URL"], options=options).cursor()
    cursor.execute("SELECT pg_sleep(%s)", [seconds])
    end()
