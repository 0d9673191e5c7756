"""Rows about many records: declaring, checking, holding and watching them."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from engine import IDLE_COMMAND, IMAGE
from install import Install, conversation, events, install, read_until
from measure import SETTLE, Bench, Figure, Side, after, amount, interleave, timed
from process import eventually, expect, megabytes
from turns import waking_turn

SPEC = """\
apiVersion: berth/v1
kind: Conversation
metadata:
  name: {name}
  labels: {{team: eng}}
spec:
  platform: slack
  state: {state}
  idleTimeout: 30m
  env: {{EDITION: {edition}}}
"""


def _names(size: int) -> list[str]:
    return [f"chat-{number}" for number in range(size)]


def _write_spec(folder: Path, name: str, edition: str, state: str = "OnDemand") -> None:
    (folder / f"{name}.yaml").write_text(SPEC.format(name=name, edition=edition, state=state))


def _spec_folder(bench: Bench, size: int, edition: str = "first", state: str = "OnDemand") -> Path:
    folder = bench.folder()
    for name in _names(size):
        _write_spec(folder, name, edition, state)
    return folder


def _declared(bench: Bench, size: int) -> AbstractContextManager[Install]:
    return install(bench, *map(conversation, _names(size)))


def _compose_round(bench: Bench, size: int) -> tuple[list[float], list[float]]:
    """How long Berth and Compose take to start `size` new containers, and to find nothing to do."""
    names, project = _names(size), bench.folder()
    # Each service gets a HOME and a workspace that outlive its container, as each conversation does.
    service = {"image": IMAGE, "command": IDLE_COMMAND, "network_mode": "none", "pull_policy": "never"}
    services = {it: {**service, "volumes": [f"{it}:/home/agent", f"./{it}:/workspace"]} for it in names}
    file = project / "compose.yaml"
    file.write_text(json.dumps({"name": "baseline", "services": services, "volumes": dict.fromkeys(names)}))
    theirs = partial(bench.program("docker-compose", "--file", file), "up", "-d")

    with install(bench, max_running=size) as berth:
        apply = partial(berth.cli, "apply", "-f", _spec_folder(bench, size, state="Running"))
        watch = berth.watch()

        def ours() -> None:
            apply()
            waiting = set(names)
            while waiting:
                idle = [it for it in events(next(watch)) if it.get("status", {}).get("phase") == "Idle"]
                waiting -= {it["metadata"]["name"] for it in idle}

        def containers() -> set[str]:
            return {it["Id"] for it in bench.engine.running()}

        new = []
        for side in (ours, theirs):
            new.append(timed(side))
            eventually(lambda: len(containers()), size * len(new), "running containers")
            time.sleep(SETTLE)
        before = containers()
        again = [timed(apply), timed(theirs)]
        expect(containers(), before, "running containers")
    bench.engine.clear()
    return new, again


def compose(bench: Bench) -> Iterator[Figure]:
    """32 conversations to running, and the same again unchanged"""
    size, baseline = 32, "compose up -d"
    new, again = zip(*(_compose_round(bench, size) for _ in range(bench.rounds(2))))
    rows = [("new conversations to running", new, 2.5), ("applied unchanged", again, 15)]
    for measure, pairs, target in rows:
        ours, theirs = zip(*pairs)
        yield Figure(f"{size} {measure}", ours, theirs, baseline, target=target)


def validate(bench: Bench) -> Iterator[Figure]:
    """Validating 1,000 files"""
    files = sorted(_spec_folder(bench, 1000).iterdir())
    berth, schema = bench.program(bench.berth), bench.scratch / "schema.json"
    # The schema of the one kind, which is less work for the baseline than that of any record.
    schema.write_text(berth("schema", "Conversation"))
    ours = partial(timed, berth, "validate", *files)
    theirs = partial(timed, bench.program("check-jsonschema", "--schemafile", schema), *files)
    samples = interleave(bench.rounds(3), ours, theirs)
    yield Figure(f"Validating {len(files):,} files", *samples, "check-jsonschema", target=40)


def crowd(bench: Bench) -> Iterator[Figure]:
    """A warm turn with 10,000 conversations declared"""
    with _declared(bench, 10_000) as many, _declared(bench, 10) as few:
        ours, theirs = (partial(timed, berth.inside("chat-0"), "true") for berth in (many, few))
        interleave(10, ours, theirs)
        samples = interleave(bench.rounds(200), ours, theirs)
        yield Figure("Warm turn, 10,000 declared", *samples, "with 10", target=1.2, kind="growth")


def homes(bench: Bench) -> Iterator[Figure]:
    """A wake, and the daemon's start, with 10,000 HOMEs"""

    def wake(berth: Install) -> float:
        took = waking_turn(bench, berth, "chat-0")
        berth.cli("stop", "chat-0")
        return took

    def start(berth: Install) -> float:
        berth.stop()
        time.sleep(SETTLE)
        took = timed(berth.start)
        # What it goes on with after its first answer must not fall into the other side's sample.
        time.sleep(SETTLE)
        return took

    with _declared(bench, 10_000) as many, _declared(bench, 10) as few:
        for berth, size in [(many, 10_000), (few, 10)]:
            berth.give_homes(_names(size))
            with_home = [it for it in berth.api("GET", "storage/usage")["items"] if it["home"]]
            expect(len(with_home), size, "HOMEs on record")
            berth.inside("chat-0")("true")
            berth.cli("stop", "chat-0")
        bench.program("sync")("--file-system", bench.scratch)
        for measure, sample, target in [("Turn that wakes", wake, 1.2), ("Daemon's start", start, 3)]:
            samples = interleave(bench.rounds(15), partial(sample, many), partial(sample, few))
            yield Figure(f"{measure}, 10,000 HOMEs", *samples, "with 10", target=target, kind="growth")


def _take_turns(berth: Install, name: str) -> None:
    for _ in range(100):
        berth.inside(name)("true")


def memory(bench: Bench) -> Iterator[Figure]:
    """The memory of the daemon and of a supervisor, after some turns"""
    for size, limit in [(10, 30), (10_000, 60)]:
        with _declared(bench, size) as berth:
            _take_turns(berth, "chat-0")
            resident = megabytes(berth.daemon.pid, "status", "VmRSS")
            yield amount(f"Daemon RSS, {size:,} conversations", [resident], "MB", limit)
        bench.engine.clear()
    with _declared(bench, 1) as berth:
        _take_turns(berth, "chat-0")
        pid = bench.engine.get(f"containers/{bench.engine.awake()['chat-0']}/json")["State"]["Pid"]
        yield amount("Supervisor's private memory", [megabytes(pid, "smaps_rollup", "Anonymous")], "MB", 2)
        yield amount("Supervisor RSS, with the shared binary", [megabytes(pid, "status", "VmRSS")], "MB")


def _spec_jobs(bench: Bench, stack: ExitStack, size: int) -> dict[str, Side]:
    # Every record differs between the two folders, so each diff and each apply has all of them to do.
    folders = [_spec_folder(bench, size, edition) for edition in ("first", "second")]
    berth = stack.enter_context(install(bench))
    berth.cli("apply", "-f", folders[0])
    name, edits = _names(size)[-1], count()

    def changing_all(*arguments: str | Path, status: int) -> float:
        said: list[str] = []
        took = timed(lambda: said.append(berth.cli(*arguments, "-f", folders[1], status=status)))
        expect(name in said[0], True, f"whether {arguments[0]} names {name}")
        return took

    def apply() -> float:
        took = changing_all("apply", status=0)
        folders.reverse()
        return took

    watched = folders[0]
    changes = stack.enter_context(install(bench, specs=watched)).watch(f"fieldSelector=metadata.name={name}")
    read_until(changes, name)

    def edit() -> None:
        edition = f"edit-{next(edits)}"
        _write_spec(watched, name, edition)
        read_until(changes, edition)

    return {
        "validate": partial(timed, berth.cli, "validate", folders[0]),
        "diff --base": partial(changing_all, "diff", "--base", folders[0], status=1),
        "diff": partial(changing_all, "diff", status=1),
        "apply": after(SETTLE, apply),
        "One watched file edited": after(SETTLE, partial(timed, edit)),
    }


def specs(bench: Bench) -> Iterator[Figure]:
    """How validate, diff, apply and an edit in the watched folder grow from 1,000 records to 10,000"""
    few, many = 1000, 10_000
    with ExitStack() as stack:
        small, large = (_spec_jobs(bench, stack, size) for size in (few, many))
        for job in small:
            samples = interleave(bench.rounds(3), large[job], small[job])
            measure = f"{job}, {many:,} records"
            yield Figure(measure, *samples, f"with {few:,}", target=many / few, kind="growth")


def watch(bench: Bench) -> Iterator[Figure]:
    """Writes a second and watch delay, with 100 watchers"""
    serial, batch = count(), 50
    with install(bench, conversation("one")) as berth:
        watchers = [berth.watch() for _ in range(100)]

        def deliver(writes: int) -> float:
            """The time from sending the first write until the last watcher has the last."""
            marks = [f"<{next(serial)}>" for _ in range(writes)]
            seen: list[bytes] = []

            def write_and_read() -> None:
                for mark in marks:
                    berth.api("PATCH", "conversations/one", {"metadata": {"annotations": {"mark": mark}}})
                seen.extend(read_until(watcher, marks[-1]) for watcher in watchers)

            took = timed(write_and_read)
            expect({mark for mark in marks for it in seen if mark.encode() not in it}, set(), "lost writes")
            return took

        deliver(1)
        rates = [batch * 1000 / deliver(batch) for _ in range(bench.rounds(5))]
        yield amount(f"Writes a second, {len(watchers)} watchers", rates, "/s")
        delays = [deliver(1) for _ in range(bench.rounds(100))]
        yield amount(f"A write reaching all {len(watchers)} watchers", delays, "ms")
