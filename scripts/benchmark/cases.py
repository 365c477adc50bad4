"""What a case is, and how its contenders take turns."""

from collections.abc import Callable, Mapping
from statistics import median

from msgspec import Struct

from benchmark.measuring import Sample
from benchmark.rig import CLONEFS, Rig

#: A contender whose runs have taken this long is not run again.
_ENOUGH_SECONDS = 6.0
Contender = Callable[[Rig], Sample]


class Target(Struct, frozen=True):
    """clonefs is to be `speedup` times as fast as the fastest of `rivals`."""

    rivals: tuple[str, ...]
    speedup: float


class Case(Struct, frozen=True):
    name: str
    group: str
    title: str
    contenders: Mapping[str, Contender]
    targets: tuple[Target, ...] = ()
    #: For a case that takes far longer to prepare than to run.
    most_runs: int | None = None


class Result(Struct, frozen=True):
    name: str
    group: str
    title: str
    targets: tuple[Target, ...]
    samples: dict[str, list[Sample]]

    def median(self, contender: str, field: str = "seconds") -> float:
        return float(median(getattr(sample, field) for sample in self.samples[contender]))

    def speedup(self, target: Target) -> tuple[float, str] | None:
        """With the rival that it is over, if both were run."""
        rivals = [rival for rival in target.rivals if rival in self.samples]
        if not rivals or CLONEFS not in self.samples:
            return None
        fastest = min(rivals, key=self.median)
        return self.median(fastest) / self.median(CLONEFS), fastest


def run_case(rig: Rig, case: Case, runs: int, wanted: Callable[[str], bool]) -> Result:
    samples: dict[str, list[Sample]] = {name: [] for name in case.contenders if wanted(name)}
    for _ in range(min(runs, case.most_runs or runs)):
        for name, taken in samples.items():
            if sum(sample.seconds for sample in taken) < _ENOUGH_SECONDS:
                taken.append(case.contenders[name](rig))
    answers = {sample.answer: name for name, taken in samples.items() for sample in taken}
    if len(answers) > 1:
        raise RuntimeError(f"the answers to {case.name} disagree: {answers}")
    return Result(case.name, case.group, case.title, case.targets, samples)
