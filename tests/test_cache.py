import os
import time

import pytest

from nexrun import Cache, NexrunError
from nexrun.system.state import StateFolder


@pytest.fixture
def state(tmp_path):
    return StateFolder(str(tmp_path / "state"))


def test_values_are_shared_through_the_folder(state):
    one, other = Cache(lambda: state, 2**20), Cache(lambda: state, 2**20)
    one.set("k", {"a": (1, None)})
    assert other.get("k") == {"a": (1, None)} and other.get("absent", 5) == 5
    assert other.delete("k") and not one.delete("k")
    assert os.stat(state / "cache.db").st_mode & 0o777 == 0o600


def test_entries_expire_and_clear_counts_only_live_ones(state):
    cache = Cache(lambda: state, 2**20)
    cache.set("short", 1, ttl="5m")
    cache.set("long", 2)
    cache.now = lambda: time.time() + 400
    assert (cache.get("short"), cache.get("long")) == (None, 2)
    assert (cache.clear(), cache.clear()) == (1, 0)


def test_remember_computes_once_even_for_none(state):
    cache, calls = Cache(lambda: state, 2**20), []
    assert [cache.remember("k", lambda: calls.append(1)) for _ in range(2)] == [None, None]
    assert calls == [1]


def test_a_full_cache_lets_the_oldest_go(state):
    cache = Cache(lambda: state, 2**20)
    for number in range(1000):
        cache.set(f"k{number}", os.urandom(5000))
    assert cache.get("k0") is None and cache.get("k999") and cache.get("k900")
    assert os.path.getsize(state / "cache.db") < 1.1 * 2**20
    with pytest.raises(ValueError, match="cache_size"):
        cache.set("huge", bytes(2**20))


def test_a_damaged_cache_says_what_to_do(state):
    state.write("cache.db", "not a database, not at all" * 100)
    with pytest.raises(NexrunError, match="delete it"):
        Cache(lambda: state, 2**20).get("k")


def test_a_lowered_cap_takes_effect(state):
    large, small = Cache(lambda: state, 2**22), Cache(lambda: state, 2**17)
    for number in range(4000):
        large.set(f"k{number}", bytes(600))
    small.set("new", 1)
    assert small.get("new") == 1 and small.clear() < 200
