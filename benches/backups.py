"""Rows that write and restore archives."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from data import KIB, MIB, digest_of, fill
from install import Install, conversation, install
from measure import Bench, Figure, after, amount, interleave, timed
from process import Argument, expect, megabytes

BASELINE = "tar --zstd, sync"
# Berth copies a file that has changed within the last few seconds only once it has paused the conversation.
SETTLING_SECONDS = 3.0


def _fill_large_home(berth: Install) -> Path:
    """Gives the conversation `one` 500 MB in 5,204 files."""
    berth.cli("wake", "one")
    home = berth.homes / "one/home"
    fill(home / "binary", 4, 60 * MIB)
    fill(home / "logs", 200, MIB, text=True)
    fill(home / "source", 5000, 8 * KIB, text=True)
    return home


class Peaks:
    """The most memory that the CLI and the daemon have held."""

    def __init__(self) -> None:
        self.cli: list[float] = []
        self.daemon: list[float] = []

    def timed(self, berth: Install, *arguments: Argument) -> float:
        took = timed(lambda: self.cli.append(berth.cli.start(*arguments).peak_memory()))
        self.daemon.append(megabytes(berth.daemon.pid, "status", "VmHWM"))
        return took

    def figures(self, verb: str) -> Iterator[Figure]:
        yield amount(f"Peak memory of {verb}, CLI", self.cli, "MB")
        yield amount(f"Peak memory of {verb}, daemon", self.daemon, "MB")


def _compare_backups(bench: Bench, berth: Install, what: str, peaks: Peaks) -> Iterator[Figure]:
    """Both sides read the same files, and end with an archive that is on disk."""
    tar, sync = bench.program("tar", "--zstd"), bench.program("sync")
    our_file, their_file = bench.scratch / "backup", bench.scratch / "tree.tar.zst"

    def make_room(file: Path) -> None:
        file.unlink(missing_ok=True)
        sync("--file-system", bench.scratch)

    def ours() -> float:
        make_room(our_file)
        return peaks.timed(berth, "backup", our_file)

    def theirs() -> float:
        make_room(their_file)
        return timed(tar, "-cf", their_file, "-C", berth.homes, ".") + timed(sync, their_file)

    after(SETTLING_SECONDS, ours)()
    yield Figure(f"Backup of {what}", *interleave(bench.rounds(5), ours, theirs), BASELINE, target=1.5)

    def files_in(archive: Path) -> int:
        return sum(line.startswith("-") and "/home/" in line for line in tar("-tvf", archive).splitlines())

    expect(files_in(our_file), files_in(their_file), "files in the archive")
    our_size, their_size = ([file.stat().st_size / 1e6] for file in (our_file, their_file))
    yield Figure(f"Archive of {what}", our_size, their_size, "tar --zstd", unit="MB", kind="amount")


def backup(bench: Bench) -> Iterator[Figure]:
    """Backing up one HOME of 500 MB"""
    peaks = Peaks()
    with install(bench, conversation("one")) as berth:
        _fill_large_home(berth)
        yield from _compare_backups(bench, berth, "one HOME of 500 MB", peaks)
    yield from peaks.figures("backup")


def small(bench: Bench) -> Iterator[Figure]:
    """Backing up 400 small HOMEs"""
    names = [f"chat-{number}" for number in range(400)]
    with install(bench, *map(conversation, names)) as berth:
        berth.give_homes(names)
        for name in names:
            home = berth.homes / name / "home"
            fill(home / ".config", 20, KIB, text=True)
            fill(home / ".claude/projects", 10, 24 * KIB, text=True)
        yield from _compare_backups(bench, berth, f"{len(names)} HOMEs of 260 kB", Peaks())


def restore(bench: Bench) -> Iterator[Figure]:
    """Restoring one HOME of 500 MB"""
    host, tar, sync = bench.program("busybox"), bench.program("tar", "--zstd"), bench.program("sync")
    our_file, their_file = bench.scratch / "backup", bench.scratch / "tree.tar.zst"
    with install(bench, conversation("one")) as berth:
        home = _fill_large_home(berth)
        berth.cli("backup", our_file)
    tar("-cf", their_file, "-C", home, ".")
    digest, peaks = digest_of(host, home), Peaks()

    def ours() -> float:
        bench.engine.clear()
        with ExitStack() as stack:
            berth = Install(bench, stack)
            sync("--file-system", bench.scratch)
            took = peaks.timed(berth, "restore", our_file, "--yes")
            expect(digest_of(berth.inside("one"), "~"), digest, "restored files")
        return took

    def theirs() -> float:
        folder = bench.folder()
        sync("--file-system", folder)
        took = timed(tar, "-xf", their_file, "-C", folder) + timed(sync, "--file-system", folder)
        expect(digest_of(host, folder), digest, "extracted files")
        return took

    yield Figure("Restore of one HOME of 500 MB", *interleave(bench.rounds(3), ours, theirs), BASELINE)
    yield from peaks.figures("restore")
