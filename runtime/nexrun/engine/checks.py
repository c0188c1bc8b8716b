"""Mistakes in tasks that only show once it is known how, where and as whom they will run."""

from collections.abc import Sequence

from nexrun.crontab.permissions import check_rights
from nexrun.runners.isolated import Isolation
from nexrun.tasks.naming import is_lambda
from nexrun.tasks.task import Task
from nexrun.tasks.work import Call, Shell


def check_tasks(tasks: Sequence[Task], isolation: Isolation, shared: bool) -> None:
    check_rights(list(tasks))
    for task in tasks:
        if task.policy.isolated and type(task.work) is not Shell:
            isolation.pack(task)
        if shared and not task.named and type(task.work) is Call and is_lambda(task.work.fn):
            raise task.error("on a shared ledger, hosts must agree on a lambda's name; add .name()")
