"""The row that times a neighbour's turns during heavy storage work."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from data import fill
from install import conversation, install
from measure import Bench, Figure, Samples, timed

FILES = 200_000
# The time between two of the neighbour's turns, in seconds.
GAP = 0.02


def neighbour(bench: Bench) -> Iterator[Figure]:
    """A neighbour's warm turn during a backup, a snapshot and a purge of 200,000 files"""
    cp = bench.program("cp", "-a")
    with install(bench, conversation("large"), conversation("neighbour")) as berth:
        berth.inside("large")("true")
        home, turn = berth.homes / "large/home", berth.inside("neighbour")
        for folder in range(FILES // 1000):
            fill(home / str(folder), 1000, 200, text=True)
        turn("true")

        def turns_during(work: Callable[[], object]) -> Samples:
            samples = []
            with ThreadPoolExecutor() as pool:
                working = pool.submit(work)
                while not working.done():
                    samples.append(timed(turn, "true"))
                    time.sleep(GAP)
                working.result()
            return samples

        beside_cp = turns_during(lambda: cp(home, bench.scratch / "copy"))
        during_backup = turns_during(lambda: berth.cli("backup", bench.scratch / "backup"))
        during_snapshot = turns_during(lambda: berth.cli("snapshot", "create", "large"))
        berth.cli("delete", "conversation", "large")
        during_purge = turns_during(lambda: berth.cli("storage", "purge", "large", "--yes"))
    for what, samples in [("backup", during_backup), ("snapshot", during_snapshot), ("purge", during_purge)]:
        name = f"A neighbour's turn during a {what} of {FILES:,} files"
        yield Figure(name, samples, beside_cp, "beside cp -a", target=1.5, kind="growth")
