"""Runs programs with as little as possible between the clock and the program."""

import os
import select
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Argument = str | Path


class Failure(Exception):
    """A wrong result, which makes the row's timings worthless."""


def expect(found: T, wanted: T, what: str) -> None:
    if found != wanted:
        raise Failure(f"{what}: wanted {wanted!r:.200}, found {found!r:.200}")


def eventually(find: Callable[[], T], wanted: T, what: str) -> None:
    """For what an engine lists: a turn can be over before the engine counts its container as running."""
    deadline = time.monotonic() + 5
    while (found := find()) != wanted and time.monotonic() < deadline:
        time.sleep(0.02)
    expect(found, wanted, what)


@cache
def locate(program: str) -> str:
    if path := shutil.which(program):
        return path
    raise Failure(f"{program} is not installed")


def read_text(pipe: int) -> str:
    return b"".join(iter(lambda: os.read(pipe, 1 << 16), b"")).decode(errors="replace").strip()


def count_bytes(pipe: int) -> int:
    """Drains a pipe inside the kernel, so that Python's speed is not what is measured."""
    with open(os.devnull, "wb") as sink:
        return sum(iter(lambda: os.splice(pipe, sink.fileno(), 1 << 20), 0))


@dataclass(frozen=True)
class Process:
    argv: list[str]
    pid: int
    stdout: int
    stderr: int

    def finish(self, read: Callable[[int], T], status: int = 0) -> T:
        """Reads the output to its end, and fails unless the process exits with `status`."""
        try:
            output = read(self.stdout)
            found = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            if found != status:
                complaint = os.pread(self.stderr, 2000, 0).decode(errors="replace").strip()
                raise Failure(f"`{' '.join(self.argv):.200}` exited with {found}: {complaint or output}")
            return output
        finally:
            os.close(self.stdout)
            os.close(self.stderr)

    def peak_memory(self) -> float:
        """Finishes, and gives the peak in MB. It is polled because rusage would count Python's as well."""

        def poll(pipe: int) -> float:
            peak = 0.0
            while not select.select([pipe], [], [], 0.01)[0] or os.read(pipe, 1 << 16):
                # A process that is exiting has no such field.
                with suppress(KeyError):
                    peak = megabytes(self.pid, "status", "VmHWM")
            return peak

        return self.finish(poll)


class Program:
    """A command, its first arguments and its whole environment."""

    def __init__(self, env: Mapping[str, str], name: Argument, *arguments: Argument) -> None:
        self.env = env
        self.argv = [locate(str(name)), *map(str, arguments)]

    def start(self, *arguments: Argument) -> Process:
        argv = [*self.argv, *map(str, arguments)]
        (reader, writer), stderr = os.pipe(), os.memfd_create("stderr")
        streams = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, stderr, 2)]
        pid = os.posix_spawn(argv[0], argv, self.env, file_actions=streams)
        os.close(writer)
        return Process(argv, pid, reader, stderr)

    def __call__(self, *arguments: Argument, status: int = 0) -> str:
        return self.start(*arguments).finish(read_text, status)

    def then(self, *arguments: Argument) -> "Program":
        return Program(self.env, *self.argv, *arguments)


def megabytes(pid: int, file: str, *fields: str) -> float:
    """The sum of some of the kB fields in /proc/PID/FILE."""
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    values = dict(line.split(":", 1) for line in lines)
    return sum(int(values[field].split()[0]) for field in fields) * 1024 / 1e6
