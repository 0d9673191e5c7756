"""A private Kubernetes cluster, and the rows that run on it."""

import ctypes
import json
import os
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from engine import IDLE_COMMAND, IMAGE, REPOSITORY, Engine, started
from install import Install, conversation, install
from measure import Bench, Figure, amount, interleave, timed
from process import Failure, Program, expect, megabytes
from turns import compare_warm

OWN_IMAGE = "berth-test/berth:latest"
# The kubelet goes on working for a while after a Pod has come or gone, in seconds.
SETTLE = 2.0


def _settle() -> None:
    """The kubelet looks at containers once a second. A fixed pause would put every sample in step with that."""
    time.sleep(SETTLE + random.random())


class Cluster(Engine):
    def title(self) -> str:
        version = json.loads(Program(self.env, "kubectl")("version", "--output=json"))["serverVersion"]
        return f"Kubernetes {version['gitVersion'].lstrip('v')}"

    def clear(self) -> None:
        Program(self.env, "kubectl")("delete", "pods,pvc", "--all", "--force", "--wait=false")


@contextmanager
def private_cluster(berth: Path) -> Iterator[Engine]:
    """Moves this process into the cluster's network namespace for good."""
    with started("cluster") as ready, open(ready["netns"]) as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
            raise Failure("cannot enter the cluster's network namespace")
        folder = Path(ready["dir"])
        with (folder / "berth.tar").open("wb") as tar:
            subprocess.run([REPOSITORY / "scripts/berth-image", berth], stdout=tar, check=True)
        subprocess.run([*ready["load"], OWN_IMAGE, tar.name], stdout=subprocess.DEVNULL, check=True)
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": ready["kubeconfig"]}
        runtime = {"engine": "kubernetes", "cluster": {"podPidsLimit": 1024}}
        yield Cluster("kubectl", Path(), folder, 0, 0, {**env, "BERTH_IMAGE": OWN_IMAGE}, runtime)


def _bare_pod(bench: Bench) -> float:
    """Creates a Pod with no volume, and gives the time until the cluster reports it Ready."""
    kubectl = bench.program("kubectl")
    ready = '--output=jsonpath={.status.conditions[?(@.type=="Ready")].status}{"\\n"}'
    command = kubectl.then("get", "pods", "--field-selector=metadata.name=bare", "--watch", ready).argv
    with subprocess.Popen(command, env=kubectl.env, stdout=subprocess.PIPE, text=True) as watch:
        _settle()
        options = ["--image-pull-policy=IfNotPresent", "--restart=Never", "--command", "--"]
        kubectl("run", "bare", f"--image={IMAGE}", *options, *IDLE_COMMAND)
        # From the moment the Pod exists, so that kubectl's own start does not count.
        took = timed(lambda: expect("True\n" in (watch.stdout or ()), True, "whether it became Ready"))
        watch.kill()
        return took


def warm(bench: Bench) -> Iterator[Figure]:
    """A warm turn through the CLI"""
    _bare_pod(bench)
    theirs = partial(timed, bench.program("kubectl"), "exec", "bare", "--", "true")
    with install(bench, conversation("one")) as berth:
        ours = partial(timed, berth.inside("one"), "true")
        yield from compare_warm(bench, "Warm turn, CLI", ours, theirs, "kubectl exec", (10, 10))


def wake(bench: Bench) -> Iterator[Figure]:
    """A turn that wakes a stopped conversation"""
    with install(bench, conversation("one")) as berth:
        run = berth.inside("one")
        run("true")
        berth.cli("stop", "one")

        def ours() -> float:
            _settle()
            took = timed(run, "true")
            berth.cli("stop", "one")
            return took

        def theirs() -> float:
            took = _bare_pod(bench)
            bench.program("kubectl")("delete", "pod", "bare", "--force")
            return took

        samples = interleave(bench.rounds(21), ours, theirs)
        yield Figure("Turn that wakes", *samples, "a bare Pod to Ready", target=1.2, kind="growth")


def _busy_ms(berth: Install) -> float:
    """The processor time of the daemon's main thread, which does all but wait for disks."""
    return int(Path(f"/proc/{berth.daemon.pid}/schedstat").read_text().split()[0]) / 1e6


def pods(bench: Bench) -> Iterator[Figure]:
    """What the daemon spends with few Pods and with many"""
    names = [f"chat-{number}" for number in range(100)]
    with install(bench, *map(conversation, names), max_running=len(names) + 1) as berth:

        def cost(times: int, *steps: tuple[str, Any]) -> list[float]:
            time.sleep(SETTLE)
            before = _busy_ms(berth)
            for verb, body in steps * times:
                berth.api("POST", f"conversations/{names[0]}/{verb}", body)
            return [(_busy_ms(berth) - before) / times]

        turn = ("exec", {"command": ["true"]})
        for count in (10, len(names)):
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(partial(berth.cli, "wake"), names[:count]))
            yield amount(f"Daemon's CPU for a warm turn, {count} Pods", cost(1000, turn), "ms")
            yield amount(
                f"Daemon's CPU for a stop and a wake, {count} Pods", cost(5, ("stop", {}), turn), "ms"
            )
            yield amount(f"Daemon RSS, {count} Pods", [megabytes(berth.daemon.pid, "status", "VmRSS")], "MB")
