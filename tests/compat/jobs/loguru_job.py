import time

from loguru import logger

logger.add("loguru.log", enqueue=True, format="{message}")


def job(seconds, end):
    logger.info("working")
    logger.complete()
    time.sleep(seconds)
    end()
