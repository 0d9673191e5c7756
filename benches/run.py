"""Measures Berth beside its baselines, on private engines. Run it through `./dev bench`."""

import argparse
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import backups
import chart
import cluster
import commands
import data
import neighbours
import network
import records
import report
import snapshots
import turns
from engine import REPOSITORY, private_engine
from measure import Bench, Figure
from process import Failure

Row = Callable[[Bench], Iterator[Figure]]

HOST_ROWS: list[Row] = [
    *(turns.warm, turns.api, turns.wake, turns.evict, turns.first, turns.concurrent),
    *(records.compose, records.validate, records.crowd, records.homes),
    *(records.memory, records.specs, records.watch),
    *(data.output, data.cp, data.proxy, backups.backup, backups.small, backups.restore, commands.commands),
    *(neighbours.neighbour, network.secrets, network.tunnel, snapshots.snapshots, snapshots.many),
]
ENGINES: dict[str, list[Row]] = {
    "docker": HOST_ROWS,
    "podman": [row for row in HOST_ROWS if row not in (records.compose, records.validate, commands.commands)],
    "kubernetes": [cluster.warm, cluster.wake, cluster.pods],
}
ROWS = {row.__name__: row.__doc__ for rows in ENGINES.values() for row in rows}
# These use no engine, and run as root: the checkout's tools may be closed to other accounts.
ENGINELESS = {records.validate}
ROW_SECONDS = 300
PAGE = REPOSITORY / "docs/performance.md"


def work(row: Row, bench: Bench, parent: Connection) -> None:
    """Runs a row in this child process, which changes account once so that no sample has to."""
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(bench.scratch)
    if row not in ENGINELESS:
        os.setgroups([])
        os.setgid(bench.engine.gid)
        os.setuid(bench.engine.uid)
    try:
        for figure in row(bench):
            parent.send(figure)
    except Failure as failure:
        parent.send(failure)
    else:
        parent.send(None)


def measure(row: Row, bench: Bench) -> Iterator[Figure]:
    """Runs a row within its time, and then ends and removes whatever it left."""
    bench.scratch.mkdir()
    os.chown(bench.scratch, bench.engine.uid, bench.engine.gid)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work, args=(row, bench, sender))
    child.start()
    sender.close()
    deadline = time.monotonic() + ROW_SECONDS
    try:
        while receiver.poll(deadline - time.monotonic()):
            match receiver.recv():
                case Figure() as figure:
                    yield figure
                case Failure() as failure:
                    raise failure
                case None:
                    return
        raise Failure(f"not done after {ROW_SECONDS} s")
    except EOFError:
        raise Failure("it crashed, for the reason above") from None
    finally:
        assert child.pid
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()
        bench.engine.clear()
        shutil.rmtree(bench.scratch)


def measure_engine(kind: str, rows: list[Row], binary: Path, quick: bool) -> tuple[str, list[Figure], bool]:
    """The engine's title, its figures, and whether every row gave right results."""
    figures: list[Figure] = []
    passed = True
    with cluster.private_cluster(binary) if kind == "kubernetes" else private_engine(kind) as engine:
        # The checkout may be closed to the engine's account.
        berth = Path(shutil.copy(binary, engine.folder / "berth"))
        for row in rows:
            name, began, outcome = row.__name__, time.monotonic(), "done"
            try:
                figures.extend(measure(row, Bench(engine, berth, engine.folder / name, quick)))
            except (Failure, OSError) as failure:
                passed, outcome = False, f"FAILED: {failure}"
            print(f"{kind} {name} ({time.monotonic() - began:.0f} s): {outcome}", file=sys.stderr)
        return engine.title(), figures, passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:12}{about}" for name, about in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="what to measure; by default, everything")
    parser.add_argument("--berth", type=Path, required=True, metavar="PATH", help="the binary to measure")
    parser.add_argument("--engine", choices=ENGINES, help="use only this engine")
    parser.add_argument("--quick", action="store_true", help="take few samples")
    parser.add_argument("--report", action="store_true", help="rewrite docs/performance.md and its chart")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no row is called {unknown[0]}; there are {', '.join(ROWS)}")
    if not arguments.berth.is_file():
        parser.error(f"{arguments.berth} is not a file")
    if os.geteuid() != 0:
        parser.error("starting private engines takes root")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.report:
        # A page with no place for the figures is better found now than after the run.
        report.around_figures(PAGE)
    names: list[str] = arguments.rows or list(ROWS)
    results: dict[str, list[Figure]] = {}
    all_passed = True
    for kind in [arguments.engine] if arguments.engine else ENGINES:
        if here := [row for row in ENGINES[kind] if row.__name__ in names]:
            title, results[title], passed = measure_engine(kind, here, arguments.berth, arguments.quick)
            all_passed &= passed
            print("\n" + report.table(title, results[title]), flush=True)
    if not all_passed:
        raise Failure("Some rows failed" + (", so the docs are unchanged." if arguments.report else "."))
    if not results:
        raise Failure("None of those rows runs on that engine.")
    if arguments.report:
        report.rewrite(PAGE, results)
        PAGE.with_suffix(".svg").write_text(chart.draw(results))


if __name__ == "__main__":
    # As with Ctrl-C, so that the row in progress is cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except Failure as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
