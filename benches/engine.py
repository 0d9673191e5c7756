"""A private engine, and the containers that Berth is compared with."""

import json
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from client import Client
from process import Failure, Program, expect

REPOSITORY = Path(__file__).resolve().parent.parent
IMAGE = "berth-test/busybox:latest"
# A bare `sleep` would ignore TERM as PID 1, and every stop would wait out the engine's timeout.
IDLE_COMMAND = ["sh", "-c", "trap 'exit 0' TERM; sleep 86400 & wait"]


@dataclass(frozen=True)
class Engine:
    name: str
    socket: Path
    folder: Path
    uid: int
    gid: int
    env: dict[str, str]
    # What a Runtime needs to use it.
    runtime: dict[str, Any] = field(default_factory=dict)

    def title(self) -> str:
        return f"{'Docker' if self.name == 'docker' else 'Rootless Podman'} {self.get('version')['Version']}"

    def get(self, path: str) -> Any:
        with Client(self.socket) as api:
            return api("GET", path)

    def running(self) -> list[Any]:
        return [it for it in self.get("containers/json") if it["State"] == "running"]

    def awake(self) -> dict[str, str]:
        """The id of the running container of each conversation that has one."""
        owners = {(it["Labels"] or {}).get("berth.conversation"): it["Id"] for it in self.running()}
        return {owner: container for owner, container in owners.items() if owner}

    def clear(self) -> None:
        """Removes every container and volume. The engine is private, so all are the benchmark's."""

        def delete(path: str) -> None:
            with Client(self.socket) as api:
                api("DELETE", f"{path}?force=1")

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(delete, [f"containers/{it['Id']}" for it in self.get("containers/json?all=1")]))
        for volume in self.get("volumes")["Volumes"] or []:
            delete(f"volumes/{volume['Name']}")


@contextmanager
def started(name: str, *arguments: str) -> Iterator[Any]:
    """What a script that runs an engine says once it is ready."""
    # The script cleans up when its input closes. Its own session keeps Ctrl-C from cutting that short.
    command = [str(REPOSITORY / "scripts" / name), *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as script:
        if not (script.stdout and (line := script.stdout.readline())):
            raise Failure(f"{' '.join(command)} did not start")
        yield json.loads(line)


@contextmanager
def private_engine(name: str) -> Iterator[Engine]:
    with started("engine", name) as ready:
        env = {"PATH": os.environ["PATH"], **ready["env"]}
        yield Engine(name, Path(ready["socket"]), Path(ready["dir"]), ready["uid"], ready["gid"], env)


class Container:
    """A long-lived container, driven through the engine's CLI as gateways do without Berth."""

    def __init__(self, engine: Engine, name: str = "baseline", *options: str) -> None:
        self.name = name
        self.cli = Program(engine.env, engine.name)
        self.exec = self.cli.then("exec", name)
        run = self.cli.then("run", "--detach", "--pull=never", "--network=none", f"--name={name}")
        run(*options, IMAGE, *IDLE_COMMAND)

    def inspect(self, *, running: bool) -> None:
        found = self.cli("container", "inspect", "--format={{.State.Running}}", self.name)
        expect(json.loads(found), running, f"whether {self.name} runs")

    def start(self) -> None:
        self.cli("start", self.name)

    def stop(self) -> None:
        self.cli("stop", self.name)
