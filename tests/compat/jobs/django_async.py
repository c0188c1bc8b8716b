from asgiref.sync import sync_to_async
from django_sync import Activity, sleep


async def job(seconds, end):
    assert await Activity.objects.acount()
    await sync_to_async(sleep)(seconds)
    end()
