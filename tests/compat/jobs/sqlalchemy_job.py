import os

from sqlalchemy import create_engine, func, select
from sqlalchemy.orm import Session

url = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:")
engine = create_engine(url, pool_size=1, max_overflow=0, pool_timeout=5)


def job(seconds, end):
    session = Session(engine)  # never closed
    session.execute(select(func.pg_sleep(seconds)))
    end()
