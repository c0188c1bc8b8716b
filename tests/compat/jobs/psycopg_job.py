import os

import psycopg


def job(seconds, end):
    connection = psycopg.connect(os.environ["DATABASE_URL"])
    connection.execute("SELECT pg_sleep(%s)", [seconds])
    end()
