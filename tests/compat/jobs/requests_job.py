import os

import requests


def job(seconds, end):
    response = requests.Session().get(f"{os.environ['WEB_URL']}/{seconds}", stream=True)
    assert response.ok
    end()
