"""Rows that compare snapshots, undo and backups to a repository with restic."""

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from data import KIB, digest_of, fill
from install import Install, conversation, install
from measure import Bench, Figure, amount, interleave, timed
from process import expect, megabytes

FILES_IN_A_FOLDER = 100


class Scene:
    """A conversation with a full workspace, and a restic repository for the same files."""

    def __init__(self, bench: Bench, berth: Install, files: int, size: int) -> None:
        self.bench, self.berth = bench, berth
        self.workspace = berth.home / "Berth/slack/one"
        self.restic = bench.program("restic", "--quiet", "--repo", "theirs", "--cache-dir", "cache")
        self.folders = files // FILES_IN_A_FOLDER
        berth.cli("wake", "one")
        for number in range(self.folders):
            fill(self.folder(number), FILES_IN_A_FOLDER, size, text=True)

    def folder(self, number: int) -> Path:
        return self.workspace / str(number % 20) / str(number)

    def change_ten(self) -> None:
        for number in range(10):
            (self.folder(number * self.folders // 10) / "0").write_bytes(os.urandom(4 * KIB))
        self.settle()

    def settle(self) -> None:
        self.bench.program("sync")("--file-system", self.workspace)
        time.sleep(0.05)

    def afresh(self, repository: Path | str) -> None:
        shutil.rmtree(repository, ignore_errors=True)
        self.settle()

    def first_by_restic(self) -> float:
        self.afresh("theirs")
        self.restic("init")
        return self.by_restic()

    def by_restic(self) -> float:
        return timed(self.restic, "backup", self.workspace)


def _snapshots(scene: Scene, what: str, rounds: int) -> Iterator[Figure]:
    cli = scene.berth.cli

    def first() -> float:
        scene.afresh(scene.berth.homes / "one/snapshots")
        return timed(cli, "snapshot", "create", "one")

    def later() -> float:
        scene.change_ten()
        return timed(cli, "snapshot", "create", "one")

    samples = interleave(max(rounds // 2, 1), first, scene.first_by_restic)
    yield Figure(f"First snapshot of {what}", *samples, "restic backup", target=2)
    samples = interleave(rounds, later, scene.by_restic)
    yield Figure(f"Snapshot of {what}, 10 changed", *samples, "restic backup", target=8)


def _undo(scene: Scene, what: str, rounds: int) -> Iterator[Figure]:
    busybox = scene.bench.program("busybox")
    digest = digest_of(busybox, scene.workspace)

    def ours() -> float:
        scene.berth.cli("snapshot", "create", "one")
        scene.berth.inside("one")("true")
        scene.change_ten()
        return timed(scene.berth.cli, "undo", "one", "--yes")

    def theirs() -> float:
        scene.change_ten()
        return timed(
            scene.restic, "restore", f"latest:{scene.workspace}", "--delete", "--target", scene.workspace
        )

    samples = interleave(rounds, ours, theirs)
    ours()
    expect(digest_of(busybox, scene.workspace), digest, "the workspace's digest")
    yield Figure(f"Undo of 10 changed among {what}", *samples, "restic restore --delete", target=8)


def _repository(scene: Scene, what: str, rounds: int) -> Iterator[Figure]:
    def again() -> float:
        return timed(scene.berth.cli, "backup", "--repo", "ours")

    def first() -> float:
        scene.afresh("ours")
        return again()

    samples = interleave(max(rounds // 2, 1), first, scene.first_by_restic)
    yield Figure(f"First backup of {what} to a repository", *samples, "restic backup", target=1.2)
    samples = interleave(rounds, again, scene.by_restic)
    yield Figure(f"The same {what}, unchanged", *samples, "restic backup", target=1.2)


def _all(bench: Bench, files: int, size: int, rounds: int) -> Iterator[Figure]:
    bench.engine.env["RESTIC_PASSWORD"] = "bench"
    with install(bench, conversation("one")) as berth:
        scene, what = Scene(bench, berth, files, size), f"{files:,} files"
        yield from _snapshots(scene, what, rounds)
        yield from _undo(scene, what, rounds)
        peak = [megabytes(berth.daemon.pid, "status", "VmHWM")]
        yield amount(f"Peak memory of snapshots and undo, {what}", peak, "MB")
        yield from _repository(scene, what, rounds)
        peak = [megabytes(berth.daemon.pid, "status", "VmHWM")]
        yield amount(f"Peak memory of backups to a repository, {what}", peak, "MB")


def snapshots(bench: Bench) -> Iterator[Figure]:
    """Snapshots, undo and backups to a repository, of 15,000 files and 180 MB"""
    return _all(bench, 15_000, 12 * KIB, bench.rounds(5))


def many(bench: Bench) -> Iterator[Figure]:
    """The same with 200,000 small files"""
    return _all(bench, 200_000, KIB, 1)
