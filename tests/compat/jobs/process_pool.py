import time
from concurrent.futures import ProcessPoolExecutor


def job(seconds, end):
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(time.sleep, [seconds] * 4))
        end()
