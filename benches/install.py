"""One install of Berth in a scratch folder: its daemon, its CLI and its API."""

import json
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from client import Client
from engine import IMAGE
from measure import Bench
from process import Argument, Failure, Program, expect

Record = dict[str, Any]


def record(kind: str, name: str, **spec: object) -> Record:
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def conversation(name: str, **spec: object) -> Record:
    return record("Conversation", name, platform="slack", **spec)


class Install:
    """A daemon with no records, which `stack` ends."""

    def __init__(self, bench: Bench, stack: ExitStack, *arguments: Argument) -> None:
        self.stack = stack
        self.home = bench.folder()
        env = {**bench.engine.env, "HOME": str(self.home), "CONTAINER_HOST": f"unix://{bench.engine.socket}"}
        self.cli = Program(env, bench.berth)
        self.serve = self.cli.then("serve", *arguments)
        self.homes = self.home / ".berth/homes"
        self.start()

    def start(self) -> None:
        """Returns once the daemon has answered a request."""
        log = self.home / "daemon.log"
        with log.open("w") as stderr:
            self.daemon = subprocess.Popen(self.serve.argv, env=self.serve.env, stderr=stderr)
        self.stack.enter_context(self.daemon)
        self.stack.callback(self.daemon.kill)
        while self.daemon.poll() is None:
            try:
                self.api = self.connect()
                self.api("GET", "conversations?limit=1")
                return
            except (FileNotFoundError, ConnectionRefusedError):
                time.sleep(0.0005)
        raise Failure(f"the daemon exited: {log.read_text()}")

    def stop(self) -> None:
        self.daemon.terminate()
        expect(self.daemon.wait(), 0, "the daemon's exit status")

    def give_homes(self, names: Iterable[str]) -> None:
        """Lays out a HOME and a workspace for each conversation. The daemon adopts them when it starts."""
        self.stop()
        for name in names:
            (self.homes / name / "home").mkdir(mode=0o700, parents=True)
            (self.homes / name / "owner.json").write_text(json.dumps({"platform": "slack", "id": name}))
            (self.home / "Berth/slack" / name).mkdir(parents=True)
        self.start()

    def connect(self) -> Client:
        return self.stack.enter_context(Client(self.home / ".berth/berth.sock", "/apis/berth/v1/"))

    def apply(self, *records: Record) -> None:
        self.api("POST", "apply", {"items": records})

    def inside(self, name: str) -> Program:
        """`berth run NAME --`"""
        return self.cli.then("run", name, "--")

    def watch(self, query: str = "") -> Iterator[bytes]:
        """Changes to conversations, in pieces of whole lines, on a connection of their own."""
        return self.connect().stream("GET", f"conversations?watch=true&{query}")


@contextmanager
def install(
    bench: Bench, *records: Record, max_running: int = 8, specs: Path | None = None
) -> Iterator[Install]:
    """A running daemon that has `records`, and busybox as its default image."""
    with ExitStack() as stack:
        berth = Install(bench, stack, *([f"--specs={specs}"] if specs else []))
        spec = {"maxRunning": max_running, "defaults": {"image": IMAGE}, **bench.engine.runtime}
        berth.apply(record("Runtime", "default", **spec), *records)
        yield berth


def read_until(watch: Iterator[bytes], text: str) -> bytes:
    """What a watch says, up to and including the piece that holds `text`."""
    pieces = []
    for piece in watch:
        pieces.append(piece)
        if text.encode() in piece:
            return b"".join(pieces)
    raise Failure(f"a watch ended before {text}")


def events(lines: bytes) -> list[Record]:
    return [json.loads(line)["object"] for line in lines.splitlines()]
