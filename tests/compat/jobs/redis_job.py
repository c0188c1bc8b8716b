import os

import redis

store = redis.from_url(os.environ["REDIS_URL"], max_connections=1, socket_timeout=None)


def job(seconds, end):
    store.blpop("empty", timeout=seconds or 0.01)
    end()
