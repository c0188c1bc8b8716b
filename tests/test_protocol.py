import enum
import os
import pickle
import random
import socket
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from nexrun import App
from nexrun.protocol import codec
from nexrun.protocol.channel import Connection
from nexrun.protocol.messages import KINDS, AddTasks, Answer, Write
from nexrun.protocol.status_page import StatusPage
from nexrun.system.spawn import memory_file, socket_pair
from nexrun.tasks.spec import program_of, specs_of


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


class Moment(datetime):
    pass


def through(message):
    data = codec.encode(message)
    return codec.decode(codec.HEADER.unpack_from(data)[1], data[codec.HEADER.size :])


def test_specs_arrive_with_the_same_slots_and_fingerprints():
    app = App(timezone="Europe/Berlin")

    @app.schedule
    def tasks(s):
        s.call(int).name("a").cron("*/5 2 L * *").between("02:00", "02:30").retry(1, on=OSError)
        s.shell("true").name("b").every("90s").timezone("Asia/Tokyo").lock("l", wait=1)
        s.call(int).name("c").once_at(Moment(2031, 1, 1, tzinfo=UTC))
        s.call(int).name("d").at_start()

    sent = specs_of(app.tasks.values(), lambda task: program_of(task, True, True))
    received = through(AddTasks(sent)).tasks
    assert received == sent
    for ours, theirs in zip(sent, received, strict=True):
        assert ours.trigger.after(1_800_000_000_000) == theirs.trigger.after(1_800_000_000_000)


def test_the_apps_subclasses_arrive_as_their_plain_bases():
    sent = [Colour.RED, Level.HIGH, Moment(2027, 1, 4, tzinfo=ZoneInfo("Asia/Tokyo"))]
    received = through(Answer(1, sent)).value
    assert received == sent and list(map(type, received)) == [str, int, datetime]


@pytest.mark.parametrize("value", [Colour, os.system, App])
def test_no_other_name_is_looked_up(value):
    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        codec.decode(KINDS.index(Answer), pickle.dumps((1, value, None)))


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_whole_however_they_are_cut_and_noise_ends_the_channel(seed):
    rng, (ours, theirs) = random.Random(seed), socket_pair()
    sent = [Write(1, rng.randbytes(rng.choice([0, 5, 3000]))) for _ in range(20)]
    data = b"".join(map(codec.encode, sent)) + codec.HEADER.pack(9, 0) + rng.randbytes(9)
    received, connection = [], Connection(ours)
    connection.listen(received.append, lambda: received.append("closed"))
    with socket.socket(fileno=theirs) as sender:
        while data:
            cut = rng.choice([1, 4, 7, 2000, 9000])
            sender.sendall(data[:cut])
            data = data[cut:]
            connection.drain()
    assert received == [*sent, "closed"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_mark_is_taken_by_exactly_one_of_two_processes():
    page, count = StatusPage(memory_file()), 100_000
    for ticket in range(count):
        page.marks[ticket] = page.armed
    pid = os.fork()
    won = page.started if pid else page.succeeded
    for ticket in range(count):
        won[ticket] = page.take_mark(ticket)
    if not pid:
        os._exit(0)
    os.waitpid(pid, 0)
    assert {page.started[ticket] + page.succeeded[ticket] for ticket in range(count)} == {1}
