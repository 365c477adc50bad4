"""Which files `_delta_log` holds at one moment. Delta's version numbers are ours.

Readable versions come in runs. A run starts with a checkpoint, and every number outside a run is a
refusal: with a gap, travel by timestamp fails, and with an empty commit a reader gets another version's
rows. The commit that starts a run is a refusal too, for a reader that comes to it from an older state.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from msgspec import Struct

from clonefs.catalog.versions import Version
from clonefs.delta.chain import Chain, Holder, Step

_CHECKPOINT_INTERVAL = 100
_MILLISECOND = 10**6


class Commit(Struct, frozen=True):
    number: int
    time: int
    #: What a reader finds at this number. For a partial version, that is the whole one before it.
    state: Step | None
    #: The same for the number before.
    before: Step | None = None
    version: Version | None = None
    #: Why the JSON is a refusal.
    why: str | None = None

    @property
    def has_checkpoint(self) -> bool:
        if self.state is None or self.number <= 1:
            return False
        overwrites = self.state.is_overwrite and self.state is not self.before
        return self.before is None or overwrites or self.number % _CHECKPOINT_INTERVAL == 0


class Log:
    """Does not change."""

    def __init__(self, chain: Chain, retained: Sequence[Version]) -> None:
        """`retained` is oldest first, and `chain` has taken in the whole ones."""
        self._commits: dict[int, Commit] = {}
        whole: Version | None = None
        for version in retained:
            if version.kind != "partial":
                whole = version
            elif whole is None or (whole.ended is not None and version.time >= whole.ended):
                # The whole version that it would stand for is gone.
                continue
            self._commits[version.number] = self._commit(version, chain.steps[whole.number])
        self._numbers = list(self._commits)
        self._readable = [
            number
            for number, commit in self._commits.items()
            if commit.state and commit.state.version.number == number
        ]

    def _commit(self, version: Version, step: Step | str) -> Commit:
        number = version.number
        if isinstance(step, str):
            why = f"clonefs cannot show v{number} as Delta: {step}"
            return Commit(number, version.time, None, None, version, why)
        before = earlier.state if (earlier := self._commits.get(number - 1)) else None
        if before or number == 1:
            return Commit(number, version.time, step, before, version)
        why = f"clonefs starts this log anew at the checkpoint of v{number}: open the table again"
        return Commit(number, version.time, step, None, version, why)

    @property
    def numbers(self) -> range:
        return range(self._numbers[0] - 1, self._numbers[-1] + 1) if self._numbers else range(0)

    @property
    def newest(self) -> Commit | None:
        return self._commits[self._numbers[-1]] if self._numbers else None

    def __iter__(self) -> Iterator[Commit]:
        return filter(None, map(self.get, self.numbers))

    def get(self, number: int) -> Commit | None:
        if number in self._commits or number not in self.numbers:
            return self._commits.get(number)
        position = bisect_right(self._numbers, number)
        # Its time keeps every instant that it may have covered from finding another version.
        time = self._commits[self._numbers[position]].time - _MILLISECOND
        if position:
            time = min(time, self._commits[self._numbers[position - 1]].time + _MILLISECOND)
        if number == 0:
            # Delta counts from 0, which here is the first version's columns with no file.
            first = self._commits[1]
            return Commit(0, time, first.state, first.state, why=first.why)
        return Commit(number, time, None, why=f"clonefs no longer keeps v{number}: it has expired")

    def last_to_hold(self, holder: Holder) -> Step | None:
        for first, last in reversed(holder.spans):
            position = bisect_right(self._readable, last)
            if position and self._readable[position - 1] >= first:
                return self._commits[self._readable[position - 1]].state
        return None
