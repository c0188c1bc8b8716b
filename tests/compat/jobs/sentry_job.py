import os
import time

import sentry_sdk

sentry_sdk.init(os.environ["WEB_URL"].replace("//", "//key@") + "/1")


def job(seconds, end):
    time.sleep(seconds)
    end()
