"""Errors in tasks that only show once it is known where and as whom they will run."""

from collections.abc import Sequence

from nexrun.crontab.permissions import check_permissions
from nexrun.tasks.naming import is_lambda
from nexrun.tasks.task import Task
from nexrun.tasks.work import Call


def check_tasks(tasks: Sequence[Task], shared_ledger: bool) -> None:
    check_permissions(list(tasks))
    for task in tasks if shared_ledger else ():
        if not task.named and isinstance(task.work, Call) and is_lambda(task.work.fn):
            raise task.error("on a shared ledger, hosts must agree on a lambda's name; add .name()")
