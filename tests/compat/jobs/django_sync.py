import os

import django
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict

place = conninfo_to_dict(os.environ["DATABASE_URL"])
database = {key.upper(): place[key] for key in ("user", "password", "host", "port")}
database |= {"ENGINE": "django.db.backends.postgresql", "NAME": place["dbname"]}
settings.configure(DATABASES={"default": database})
django.setup()

from django.db import connection, models  # noqa: E402


class Activity(models.Model):
    pid = models.IntegerField(primary_key=True)

    class Meta:
        app_label, db_table, managed = "compat", "pg_stat_activity", False


def sleep(seconds):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(%s)", [seconds])


def job(seconds, end):
    assert Activity.objects.count()
    sleep(seconds)
    end()
