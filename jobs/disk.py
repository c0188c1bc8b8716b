import shutil

from nexrun import Cache, Job, current_run


class CheckDisk(Job):
    """Notes how full a disk is, and fails when it is nearly full."""

    def __init__(self, cache: Cache, path: str, limit: int = 99) -> None:
        self.cache, self.path, self.limit = cache, path, limit

    def handle(self) -> None:
        usage = shutil.disk_usage(self.path)
        percent = 100 * usage.used // usage.total
        self.cache.set("disk used", f"{percent}%", ttl="1h")
        current_run().log.info("disk", used=f"{percent}%", free_gb=usage.free // 10**9)
        if percent >= self.limit:
            raise OSError(f"the disk of {self.path} is {percent}% full")
