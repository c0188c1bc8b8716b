"""A crontab line's output goes to its MAILTO, through the machine's sendmail, as with cron."""

import os
import re
import shutil

from gevent import Timeout

from nexrun.delivery_queue import DeliveryQueue
from nexrun.protocol.messages import Environment
from nexrun.scheduler.events import Event, Events
from nexrun.scheduler.processes import CannotStart, run_to_end
from nexrun.system.logs import log
from nexrun.system.spawn import exit_text
from nexrun.tasks.work import Shell
from nexrun.text import printable

_TIMEOUT_SECONDS = 60.0
_CHARSET = re.compile(r";\s*charset=[^;]*", re.I)  # output is always kept as UTF-8


def sendmail() -> str | None:
    return shutil.which("sendmail", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/lib")


def attach(events: Events) -> None:
    queue = DeliveryQueue("mail", _deliver, 1000)

    def finished(event: Event) -> None:
        if (run := event.run) is None or not isinstance(work := run.spec.program, Shell):
            return
        wanted = work.mail and not (work.mail.only_failures and run.outcome == "succeeded")
        if wanted and run.output is not None and (text := str(run.output)):
            queue.send((run.spec.name, work, text))

    events.listen(finished, "run_finished")


def _deliver(item: tuple[str, Shell, str]) -> None:
    from email.message import EmailMessage

    task, work, output = item
    if (mail := work.mail) is None or ((program := sendmail()) is None and not mail.asked):
        return
    message = EmailMessage()
    message["From"], message["To"] = mail.sender, mail.to
    message["Subject"], message["Auto-Submitted"] = printable(mail.subject), "auto-generated"
    content_type = work.env.get("CONTENT_TYPE")
    message.set_content(output, cte="8bit" if content_type else None)
    data = bytes(message)
    if content_type:  # as text, since `email` would build the parts that some types call for
        header = f"Content-Type: {_CHARSET.sub('', content_type)}; charset=utf-8"
        data = re.sub(rb"(?m)^Content-Type:.*", lambda _: header.encode(), data, count=1)
    envelope = ("-f", mail.sender) if work.env.get("MAILFROM") else ()
    argv = (program or "sendmail", "-i", *envelope, "--", *mail.to.split(","))
    # It runs as the line's user, so it gets the line's variables and none of the daemon's.
    sending = work._replace(argv=argv, cwd="/", stdin=data)
    said: list[str] = []
    error: str | None = "it took too long"
    try:
        with Timeout(_TIMEOUT_SECONDS, False):
            code = run_to_end(sending, Environment({}, None, -1, []), said.append)
            error = exit_text(code) if code else None
    except CannotStart as failure:
        error = str(failure)
    if error is not None:
        log.error("sendmail failed", task=task, error=error, output="".join(said)[:500])
