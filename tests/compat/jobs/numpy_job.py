import time

import numpy


def job(seconds, end):
    matrix, stop = numpy.random.default_rng(1).random((200, 200)), time.monotonic() + seconds
    while numpy.linalg.inv(matrix).any() and time.monotonic() < stop:
        pass
    end()
