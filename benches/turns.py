"""Rows that time turns."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle

from client import Client
from engine import Container
from install import Install, conversation, install
from measure import SETTLE, Bench, Figure, Side, after, interleave, timed
from process import Program, eventually, expect, read_text

QUIET = 2.0


def compare_warm(
    bench: Bench, name: str, ours: Side, theirs: Side, baseline: str, targets: tuple[float, float]
) -> list[Figure]:
    """`targets` are for turns back to back, and for turns after a quiet time."""
    # The first turn creates the container, and is not a warm one.
    interleave(1, ours, theirs)
    busy = interleave(bench.rounds(4), ours, theirs, burst=10)
    quiet = interleave(bench.rounds(4), after(QUIET, ours), after(QUIET, theirs))
    return [
        Figure(f"{name}, back to back", *busy, baseline, target=targets[0]),
        Figure(f"{name}, after {QUIET:g} quiet seconds", *quiet, baseline, target=targets[1]),
    ]


def warm(bench: Bench) -> Iterator[Figure]:
    """A warm turn through the CLI"""
    container = Container(bench.engine)

    def theirs() -> None:
        container.inspect(running=True)
        container.exec("true")

    with install(bench, conversation("one")) as berth:
        ours = partial(timed, berth.inside("one"), "true")
        yield from compare_warm(
            bench, "Warm turn, CLI", ours, partial(timed, theirs), "inspect, exec", (25, 18)
        )


def api(bench: Bench) -> Iterator[Figure]:
    """A warm turn through the API"""
    container = Container(bench.engine)
    with install(bench, conversation("one")) as berth, Client(bench.engine.socket) as engine:

        def ours() -> None:
            answer = berth.api("POST", "conversations/one/exec", {"command": ["true"]})
            expect(answer["exitCode"], 0, "the exit code")

        def execute(spare: Client) -> None:
            request = {"Cmd": ["true"], "AttachStdout": True, "AttachStderr": True}
            path = "exec/" + engine("POST", f"containers/{container.name}/exec", request)["Id"]
            spare("POST", f"{path}/start", {})
            while (state := engine("GET", f"{path}/json"))["Running"]:
                pass
            expect(state["ExitCode"], 0, "the exit code")

        def theirs() -> float:
            # The engine takes over the connection that starts an exec, so one is opened beforehand.
            with Client(bench.engine.socket) as spare:
                return timed(execute, spare)

        yield from compare_warm(bench, "Warm turn, API", partial(timed, ours), theirs, "exec API", (40, 20))


def _cold_turn(container: Container, evict: Container | None = None) -> None:
    container.inspect(running=False)
    if evict:
        evict.stop()
    container.start()
    container.exec("true")


def waking_turn(bench: Bench, berth: Install, name: str) -> float:
    """Stops the engine's only running conversation, and times its next turn."""
    berth.cli("stop", name)
    expect(bench.engine.awake(), {}, "running conversations")
    time.sleep(SETTLE)
    return timed(berth.inside(name), "true")


def wake(bench: Bench) -> Iterator[Figure]:
    """A turn that wakes a stopped container"""
    container = Container(bench.engine)
    with install(bench, conversation("one")) as berth:
        berth.inside("one")("true")
        ours = partial(waking_turn, bench, berth, "one")

        def theirs() -> float:
            container.stop()
            time.sleep(SETTLE)
            return timed(_cold_turn, container)

        samples = interleave(bench.rounds(7), ours, theirs)
        yield Figure("Turn that wakes", *samples, "inspect, start, exec", target=4)


def evict(bench: Bench) -> Iterator[Figure]:
    """A turn that must stop another container first"""
    one, two = Container(bench.engine, "one"), Container(bench.engine, "two")
    one.stop()
    names, pairs = cycle(["one", "two"]), cycle([(one, two), (two, one)])
    with install(bench, conversation("one"), conversation("two"), max_running=1) as berth:

        def ours() -> float:
            name = next(names)
            took = timed(berth.inside(name), "true")
            eventually(lambda: list(bench.engine.awake()), [name], "running conversations")
            return took

        def theirs() -> float:
            return timed(_cold_turn, *next(pairs))

        # Both containers exist before the first sample, as the baseline's do.
        ours()
        ours()
        samples = interleave(bench.rounds(7), after(SETTLE, ours), after(SETTLE, theirs))
        yield Figure("Turn that evicts", *samples, "inspect, stop, start, exec", target=3.5)


def first(bench: Bench) -> Iterator[Figure]:
    """The first turn of a new conversation"""
    names = (f"new-{number}" for number in count())
    cli = bench.program(bench.engine.name)
    with install(bench) as berth:

        def our_turn(name: str) -> None:
            berth.apply(conversation(name))
            berth.inside(name)("touch", "/home/agent/note")

        def their_turn(name: str) -> None:
            cli("volume", "create", name)
            Container(bench.engine, name, f"--volume={name}:/home/agent").exec("touch", "/home/agent/note")

        def sample(turn: Callable[[str], None], its_cli: Program) -> float:
            name = next(names)
            took = timed(turn, name)
            its_cli("stop", name)
            return took

        ours = after(SETTLE, partial(sample, our_turn, berth.cli))
        theirs = after(SETTLE, partial(sample, their_turn, cli))
        # The first container of an image costs more than any later one.
        interleave(1, ours, theirs)
        samples = interleave(bench.rounds(11), ours, theirs)
        yield Figure("First turn of a new conversation", *samples, "volume create, run, exec", target=3)


def concurrent(bench: Bench) -> Iterator[Figure]:
    """64 turns at once"""
    words = [str(number) for number in range(64)]

    def at_once(run: Program) -> None:
        started = [run.start("echo", word) for word in words]
        expect([process.finish(read_text) for process in started], words, "the turns' output")

    container = Container(bench.engine)
    with install(bench, conversation("one")) as berth:
        berth.cli("wake", "one")
        ours, theirs = (
            after(SETTLE, partial(timed, at_once, run)) for run in (berth.inside("one"), container.exec)
        )
        yield Figure(f"{len(words)} turns at once", *interleave(bench.rounds(2), ours, theirs), "exec")
