"""Instants, durations and names as people type them."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clonefs.errors import InvalidInput
from clonefs.tables import names, times

NOW = times.from_datetime(datetime(2026, 4, 1, 1, 59, 59, tzinfo=UTC))


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-31 23:59:59",
        " 2026-03-31t23:59:59z ",
        "20260331T235959Z",
        "2026-04-01T01:59:59+02:00",
        "2026-03-31 23:59:59 UTC",
        "2026-04-01 01:59:59 UTC+2",
        "2026/03/31 23:59:59",
        "31.03.2026 23:59:59",
        "March 31, 2026 11:59:59 pm",
        "2026-04-01 08:59:59 Asia/Tokyo",
        "2h ago",
        "1 hour 60 minutes AGO",
    ],
)
def test_every_spelling_of_an_instant_means_the_same(text):
    assert times.to_datetime(times.parse_instant(text, NOW)) == datetime(2026, 3, 31, 23, 59, 59, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        "03/04/2026",
        "2026-03-31 12:00 CST",
        "2026-10-25 02:30 Europe/Berlin",
        "March 31",
        "2026-03",
        "12:00",
        "3M ago",
        "",
    ],
)
def test_an_ambiguous_instant_is_refused(text):
    with pytest.raises(InvalidInput):
        times.parse_instant(text, NOW)


@pytest.mark.parametrize(
    "text", ["2027-04-01+02:00", "20270401 +0200", "31 March 2027 22:00", "2027 Mar 31 10pm"]
)
def test_a_date_is_an_expiry_too(text):
    assert times.to_datetime(times.parse_expiry(text, NOW)) == datetime(2027, 3, 31, 22, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0s", 0),
        ("90m", 5400),
        ("7d", 604_800),
        ("7D", 604_800),
        ("INTERVAL 30 days", 2_592_000),
        ("1h30m", 5400),
        ("7 years", 7 * 365 * 86_400),
        ("1095 days", 1095 * 86_400),
        ("31536000s", 31_536_000),
    ],
)
def test_durations(text, seconds):
    assert times.parse_duration(text) == times.parse_expiry(text, NOW) - NOW == seconds * times.SECOND
    assert times.parse_duration(times.format_duration(seconds * times.SECOND)) == seconds * times.SECOND


PIECES = [
    *"0123456789-:/.@ TZv+",
    "2026",
    "99999999999",
    "ago",
    "UTC",
    "Europe/",
    "March",
    "d",
    "e9",
    "\0",
    "٣",
    "\udcff",
]


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=14).map("".join))
def test_any_text_parses_or_is_refused(text):
    with suppress(InvalidInput):
        instant = times.parse_instant(text, NOW)
        assert times.parse_instant(times.format_instant(instant), NOW) == instant
    with suppress(InvalidInput):
        assert times.parse_expiry(text, NOW) >= NOW
    for spelling in (text, f"a.b.c@{text}"):
        try:
            name = names.parse(spelling, NOW)
        except InvalidInput:
            continue
        assert names.parse(str(name), NOW) == name


def test_an_offset_beside_a_zone_picks_one_of_two_hours_and_may_not_contradict_it():
    instant = times.parse_instant("2026-11-01 01:30-05:00 America/New_York", 0)
    assert times.format_instant(instant) == "2026-11-01 06:30:00 UTC"
    for text, cause in [
        ("2026-03-31 10:00+02:00 Asia/Kolkata", "not that of its time zone"),
        ("2026-03-08 02:30 America/New_York", "never comes"),
        ("0001-01-01 00:00+09:00 Asia/Kolkata", "1970|not an instant"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            times.parse_instant(text, 0)
