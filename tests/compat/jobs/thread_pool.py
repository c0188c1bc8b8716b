import time
from concurrent.futures import ThreadPoolExecutor


def job(seconds, end):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(time.sleep, [seconds] * 4))
        end()
