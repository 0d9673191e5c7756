"""What a row is given, how it takes samples, and the figures that it gives back."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, ParamSpec

from engine import Engine
from process import Argument, Program

P = ParamSpec("P")
Samples = Sequence[float]
# Takes one sample, in milliseconds. It prepares and checks outside the time that it reports.
Side = Callable[[], float]

# Long enough for an engine to finish the clean-up that follows a stop or an exec, in seconds.
SETTLE = 0.2


@dataclass(frozen=True)
class Bench:
    engine: Engine
    berth: Path
    scratch: Path
    quick: bool

    def rounds(self, full: int) -> int:
        return math.ceil(full / 5) if self.quick else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def program(self, name: Argument, *arguments: Argument) -> Program:
        return Program(self.engine.env, name, *arguments)


def timed(action: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> float:
    began = time.perf_counter()
    action(*args, **kwargs)
    return (time.perf_counter() - began) * 1000


def after(seconds: float, side: Side) -> Side:
    def sample() -> float:
        time.sleep(seconds)
        return side()

    return sample


def interleave(rounds: int, ours: Side, theirs: Side, burst: int = 1) -> tuple[Samples, Samples]:
    """Lets the sides take turns, `burst` samples at a time, so that the machine's drift falls on both."""
    first: list[float] = []
    second: list[float] = []
    for _ in range(rounds):
        first += [ours() for _ in range(burst)]
        second += [theirs() for _ in range(burst)]
    return first, second


def p99(samples: Samples) -> float:
    """By nearest rank, so the largest of fewer than a hundred."""
    return sorted(samples)[math.ceil(len(samples) * 0.99) - 1]


@dataclass(frozen=True)
class Figure:
    measure: str
    ours: Samples
    theirs: Samples = ()
    baseline: str = ""
    unit: str = "ms"
    target: float | None = None
    # A speed-up is theirs over ours and must reach the target. Growth is ours over theirs and, like an
    # amount, must stay within it.
    kind: Literal["speed-up", "growth", "amount"] = "speed-up"

    @property
    def score(self) -> float:
        ours = statistics.median(self.ours)
        if self.kind == "amount":
            return ours
        theirs = statistics.median(self.theirs)
        return theirs / ours if self.kind == "speed-up" else ours / theirs

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.score >= self.target if self.kind == "speed-up" else self.score <= self.target


def amount(measure: str, samples: Samples, unit: str, under: float | None = None) -> Figure:
    return Figure(measure, samples, unit=unit, target=under, kind="amount")
