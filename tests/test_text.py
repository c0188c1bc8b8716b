import pytest

from nexrun.text import (
    did_you_mean,
    join_words,
    plural,
    printable,
    quoted,
    redact,
    shorten,
    storable,
)


def test_printable_spells_out_what_a_terminal_would_obey():
    assert printable("a\x1b[2J\n\x9b\u202e\udc80é") == r"a\x1b[2J\n\x9b\u202e\udc80é"
    assert printable("a\n\tb\r", keep="\n\t") == "a\n\tb\\r"


def test_storable():
    assert storable("a\0\udc80é\n https://u:p@a.test") == "a\\x00\\udc80é\n https://u:***@a.test"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:p@ss@db:5432/shop", "postgresql://ann:***@db:5432/shop"),
        ("redis://:hunter2@cache", "redis://:***@cache"),
        ("GET /x?a=1&API_KEY=abc&b=2", "GET /x?a=1&API_KEY=***&b=2"),
        ("https://a.test/0b5c1f0e-55aa-4f0e-9d3c-0123456789ab/fail", "https://a.test/***/fail"),
        ("/x?apiKey=a&sig=b&X-Amz-Signature=c", "/x?apiKey=***&sig=***&X-Amz-Signature=***"),
        (
            "/x?auth=a&passwd=b&keys=c&authorization=d",
            "/x?auth=***&passwd=***&keys=***&authorization=***",
        ),
        (
            "?author=https://a.test/?token=x&passhash=y",
            "?author=https://a.test/?token=***&passhash=***",
        ),
        ("https://a.test/hook/xoxb-1234567890-Zq8vLp2WxYt7", "https://a.test/hook/***"),
    ],
)
def test_redact_hides_secrets(text, shown):
    assert redact(text) == shown
    assert redact(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "http://a.test:8080/a-long-path-without-any-digits?page=2",
        "ann@a.test",
        "x=1",
        "https://a.test/search?keyword=shoes&author=kim&design=3&passenger=2",
        "https://a.test/2027-01-04T02:00:00Z?KEYWORD=a&sort_key=b&max_tokens=9&assignee=c",
        "https://a.test/orders/2027-01-04-invoice-batch-0042",
    ],
)
def test_redact_leaves_the_rest(text):
    assert redact(text) == text


def test_shorten():
    assert [shorten(text, 3) for text in ("abc", "abcd")] == ["abc", "ab…"]


def test_quoted_hides_before_it_cuts():
    assert quoted("https://ann:" + "s" * 100 + "@a.test") == "'https://ann:***@a.test'"
    assert len(quoted("x" * 1000)) == 80


def test_plural_and_listed():
    assert [plural(count, "run") for count in (0, 1, 1200)] == ["0 runs", "1 run", "1,200 runs"]
    assert [join_words("a"), join_words("ab"), join_words("abc", "or")] == [
        "a",
        "a and b",
        "a, b or c",
    ]


def test_did_you_mean():
    known = ["Reports.Nightly", "America/Argentina/Buenos_Aires"]
    assert did_you_mean("reports.nihgtly", known) == " Did you mean 'Reports.Nightly'?"
    assert "Buenos_Aires" in did_you_mean("buenos", known)
    assert did_you_mean("zzz", known) == did_you_mean("", known) == ""
