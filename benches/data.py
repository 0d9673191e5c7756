"""Rows that move bytes: output, files and the proxy."""

import os
import shutil
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from engine import Container
from install import conversation, install
from measure import Bench, Figure, interleave, timed
from process import Argument, Program, count_bytes, expect

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def fill(folder: Path, files: int, size: int, *, text: bool = False) -> Path:
    """Makes a folder of random files. Text is hexadecimal, and so compresses to about half."""
    folder.mkdir(parents=True)
    for number in range(files):
        content = os.urandom(size // 2).hex().encode() if text else os.urandom(size)
        (folder / str(number)).write_bytes(content)
    return folder


def digest_of(run: Program, folder: Argument) -> str:
    """Of the names and contents of a folder's files. `run` runs busybox, on the host or in a container."""
    return run("sh", "-c", f"cd {folder} && find . -type f | sort | xargs md5sum | md5sum")


def output(bench: Bench) -> Iterator[Figure]:
    """1 GiB of a run's output"""

    def drain(run: Program) -> None:
        process = run.start("dd", "if=/dev/zero", f"bs={MIB}", f"count={GIB // MIB}")
        expect(process.finish(count_bytes), GIB, "bytes of output")

    container = Container(bench.engine)
    with install(bench, conversation("one")) as berth:
        berth.cli("wake", "one")
        ours, theirs = (partial(timed, drain, run) for run in (berth.inside("one"), container.exec))
        yield Figure("1 GiB of output", *interleave(bench.rounds(3), ours, theirs), "exec", target=3)


def cp(bench: Bench) -> Iterator[Figure]:
    """Copying one large file and many small ones, in and out"""
    host, container = bench.program("busybox"), Container(bench.engine, "one")
    inner, outer = "/tmp/copy", bench.scratch / "copy"

    def copy_in(cli: Program, run: Program, source: Path, digest: str) -> float:
        run("rm", "-rf", inner)
        took = timed(cli, "cp", source, f"one:{inner}")
        expect(digest_of(run, inner), digest, "the copy's digest")
        return took

    def copy_out(cli: Program, digest: str) -> float:
        took = timed(cli, "cp", f"one:{inner}", outer)
        expect(digest_of(host, outer), digest, "the copy's digest")
        shutil.rmtree(outer)
        return took

    with install(bench, conversation("one")) as berth:
        sides = [(berth.cli, berth.inside("one")), (container.cli, container.exec)]
        for what, files, size in [("one file of 64 MiB", 1, 64 * MIB), ("1,000 small files", 1000, 4 * KIB)]:
            source = fill(bench.folder() / "source", files, size)
            digest = digest_of(host, source)
            ours, theirs = (partial(copy_in, cli, run, source, digest) for cli, run in sides)
            yield Figure(f"cp in, {what}", *interleave(bench.rounds(3), ours, theirs), "cp")
            ours, theirs = (partial(copy_out, cli, digest) for cli, _ in sides)
            yield Figure(f"cp out, {what}", *interleave(bench.rounds(3), ours, theirs), "cp")


class _Filler(socketserver.StreamRequestHandler):
    """Answers `GET /N` with N bytes."""

    disable_nagle_algorithm = True
    block = memoryview(b"x" * MIB)

    def handle(self) -> None:
        size = int(self.rfile.readline().split()[1].rpartition(b"/")[2])
        while self.rfile.readline().strip():
            pass
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {size}\r\nConnection: close\r\n\r\n".encode())
        for sent in range(0, size, MIB):
            self.wfile.write(self.block[: size - sent])


@contextmanager
def _web_server() -> Iterator[str]:
    with socketserver.TCPServer(("127.0.0.1", 0), _Filler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def proxy(bench: Bench) -> Iterator[Figure]:
    """A small and a large GET through the proxy"""
    small, batch, large = 100, 50, 256 * MIB

    def shell(run: Program, script: str) -> str:
        return run("sh", "-ec", f"unset no_proxy NO_PROXY; {script}")

    def latency(run: Program) -> float:
        # Many requests to a sample, so that starting the shell hardly counts.
        script = f"for _ in $(seq {batch}); do wget -qO- http://{address}/{small}; done"
        return timed(lambda: expect(shell(run, script), "x" * small * batch, "the bodies")) / batch

    def download(run: Program) -> float:
        # wget fails if it gets less than the Content-Length.
        return timed(shell, run, f"wget -qO /dev/null http://{address}/{large}")

    with (
        _web_server() as address,
        install(bench, conversation("one", network={"allowPrivate": [address]})) as berth,
    ):
        berth.cli("wake", "one")
        for what, sample, rounds in [("small GET", latency, 10), (f"GET of {large // MIB} MiB", download, 3)]:
            ours, theirs = (partial(sample, run) for run in (berth.inside("one"), bench.program("busybox")))
            yield Figure(f"Proxy, {what}", *interleave(bench.rounds(rounds), ours, theirs), "direct")
