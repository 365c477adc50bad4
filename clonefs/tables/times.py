"""Durations and instants as people type them. Inside, both are nanoseconds."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

from clonefs.errors import InvalidInput

SECOND = 10**9
HOUR = 3600 * SECOND
DAY = 24 * HOUR
YEAR = 365 * DAY
LONGEST = 100 * YEAR
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_YEAR = 2200
_AMOUNT = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)\s*([A-Za-z]+)[\s,]*", re.ASCII)
_ZONE_NAME = re.compile(r"\s+([A-Za-z]+(?:/[A-Za-z_+-]+)+)$")
_INSTANT_EXAMPLES = "Write it as 2026-03-31 23:59:59, with an offset unless it is UTC, or as `2h ago`."


def parse_duration(duration: str | timedelta) -> int:
    if isinstance(duration, timedelta):
        span = duration // timedelta(microseconds=1) * 1000
    else:
        span = _parse_amounts(duration)
    if not 0 <= span <= LONGEST:
        raise InvalidInput(f"the duration {duration} is not between 0s and 100 years.")
    return span


def _parse_amounts(text: str) -> int:
    import humanfriendly

    amounts = re.sub(r"(?i)^interval\s+", "", text.strip())
    if amounts == "0":
        return 0
    found = _AMOUNT.findall(amounts) if len(amounts) < 100 else []
    if any(unit == "M" for _, unit in found):
        raise InvalidInput(
            f"{text!r} could mean minutes or months. Write minutes as 90m, and months in days."
        )
    try:
        if found and not _AMOUNT.sub("", amounts):
            seconds = sum(
                # humanfriendly's year has 52 weeks, and would end a retention early.
                float(number) * (YEAR // SECOND)
                if unit.lower() in ("y", "year", "years")
                else humanfriendly.parse_timespan(f"{number} {unit}")
                for number, unit in found
            )
            return round(float(seconds) * 10**6) * 1000
    except humanfriendly.InvalidTimespan:
        pass
    raise InvalidInput(f"{text!r} is not a duration. Write it as 0s, 90m, 7d or `interval 30 days`.")


def format_duration(span: int) -> str:
    for unit, size in (("d", DAY), ("h", HOUR), ("m", 60 * SECOND)):
        if span and span % size == 0:
            return f"{span // size}{unit}"
    return f"{span / SECOND:f}".rstrip("0").rstrip(".") + "s"


def parse_instant(instant: str | datetime, now: int) -> int:
    """An instant is UTC unless it says otherwise."""
    if isinstance(instant, str):
        text = instant.strip()
        if text.lower() == "now":
            return now
        if text.lower().endswith(" ago"):
            return now - parse_duration(text[:-4])
        instant = _parse_date(text)
    if not 1970 <= instant.year < _LAST_YEAR:
        raise InvalidInput(f"{instant} is not between the years 1970 and {_LAST_YEAR}.")
    return from_datetime(instant)


def parse_expiry(expiry: str | datetime | timedelta, now: int) -> int:
    """A duration from now, or an instant that has not passed."""
    if isinstance(expiry, timedelta) or (isinstance(expiry, str) and _looks_like_duration(expiry)):
        return now + parse_duration(expiry)
    if (instant := parse_instant(expiry, now)) < now:
        raise InvalidInput(f"the expiry {format_instant(instant)} has already passed.")
    return instant


def _looks_like_duration(text: str) -> bool:
    """Also for a mistyped one, so that the error speaks of durations."""
    with suppress(InvalidInput):
        _parse_amounts(text)
        return True
    return not re.search(r"\d{4}\b|\d{8}|\d[-/:]|\bago\s*$", text)


def _parse_date(text: str) -> datetime:
    # Both parsers would take the offset for a time of day.
    text = re.sub(r"^(\d{4}-?\d\d-?\d\d) ?(?=\+\d)", r"\1T00:00", text)
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        return _parse_other_spelling(text)


def _parse_other_spelling(text: str) -> datetime:
    from zoneinfo import ZoneInfo

    from dateutil import parser, tz

    def zone_of(name: str | None, offset: int | None) -> tzinfo | None:
        if offset is None and name is not None:
            raise InvalidInput(f"{name} in {text!r} can mean several time zones. Give an offset, as +02:00.")
        return None if offset is None else tz.tzoffset(None, offset)

    # dateutil reads UTC+2 as POSIX does, two hours west; people mean east.
    plain = re.sub(r"(?i)(?:UTC|GMT)(?=[+-]\d)", "", text[:100])
    orders = (False,) if re.match(r"\d{4}", plain) else (False, True)
    try:
        zone = ZoneInfo(named[1]) if (named := _ZONE_NAME.search(plain)) else None
        # Two defaults show whether the year, month or day was left out.
        readings = [
            {
                parser.parse(_ZONE_NAME.sub("", plain), default=default, dayfirst=order, tzinfos=zone_of)
                for order in orders
            }
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        ]
        complete = readings[0] == readings[1] and re.search(r"\d{4}", plain)
    except InvalidInput:
        raise
    except (ValueError, ArithmeticError, KeyError, OSError):
        complete = None
    if not complete or len(text) > 100:
        raise InvalidInput(f"{text[:100]!r} is not an instant. {_INSTANT_EXAMPLES}")
    if len(readings[0]) > 1:
        raise InvalidInput(f"{text!r} could have the day or the month first. {_INSTANT_EXAMPLES}")
    found: datetime = readings[0].pop()
    # The caller refuses other years, at whose ends a zone's arithmetic overflows.
    return _in_zone(text, found, zone) if zone and 1970 <= found.year < _LAST_YEAR else found


def _in_zone(text: str, found: datetime, zone: tzinfo) -> datetime:
    first, second = (found.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if found.tzinfo:
        if found.astimezone(zone).utcoffset() != found.utcoffset():
            raise InvalidInput(f"the offset in {text!r} is not that of its time zone. Leave one out.")
        return found
    if first.timestamp() < second.timestamp():
        raise InvalidInput(f"{text!r} comes twice, as the clocks go back then. Give an offset, as +02:00.")
    if first.timestamp() > second.timestamp():
        raise InvalidInput(f"{text!r} never comes, as the clocks go forward then. Give an offset, as +02:00.")
    return first


def from_datetime(moment: datetime) -> int:
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def to_datetime(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=instant // 1000)


def format_instant(instant: int) -> str:
    """Exact, so that it can be pasted into `--as-of`."""
    return f"{to_datetime(instant).replace(tzinfo=None).isoformat(' ')} UTC"
