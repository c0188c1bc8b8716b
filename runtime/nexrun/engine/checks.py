"""Mistakes in tasks that only show once it is known how, where and as whom they will run."""

from collections.abc import Sequence

from nexrun.runners.isolated import Isolation
from nexrun.schedule.naming import is_lambda
from nexrun.schedule.rights import check_rights
from nexrun.schedule.task import Task
from nexrun.schedule.work import Call, Shell


def check_tasks(tasks: Sequence[Task], isolation: Isolation, shared: bool) -> None:
    check_rights(list(tasks))
    for task in tasks:
        if task.policy.isolated and type(task.work) is not Shell:
            isolation.pack(task)
        if shared and not task.named and type(task.work) is Call and is_lambda(task.work.fn):
            raise task.mistake(
                "on a shared ledger, hosts must agree on a lambda's name; add .name()"
            )
