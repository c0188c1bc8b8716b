import multiprocessing
import time


def job(seconds, end):
    with multiprocessing.Pool(2) as pool:
        pool.map(time.sleep, [seconds] * 4)
        end()
