"""The commands and routes that no other row times, on an install of the usual size and one of ten times it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

from install import Install, conversation, install
from measure import Bench, Figure, interleave, timed

# For each conversation that has a container, a HOME and a history of runs, there are this many that have none.
DORMANT = 200
RUNS = 20


def _jobs(berth: Install, size: int) -> dict[str, Callable[[], object]]:
    """Fills an install with `size` conversations, and gives what is to be timed in it."""
    berth.apply(*(conversation(f"chat-{number}") for number in range(size)))
    for number in range(size // DORMANT):
        for _ in range(RUNS):
            berth.api("POST", f"conversations/chat-{number}/exec", {"command": ["true"]})
    serial, one = count(), "conversations/chat-0"

    def create_and_delete() -> None:
        made = berth.api("POST", "ensure", {"platform": "slack", "id": f"C{next(serial)}"})
        berth.api("DELETE", f"conversations/{made['metadata']['name']}")

    def lease() -> None:
        spec = {"conversation": "chat-0", "holder": "bench", "ttl": "1m"}
        path = "leases/" + berth.api("POST", "leases?wait=true", {"spec": spec})["metadata"]["name"]
        berth.api("POST", f"{path}/renew")
        berth.api("DELETE", path)

    def detach() -> None:
        berth.cli("attach", berth.cli("run", "chat-0", "-d", "--", "true"))

    commands = [
        *("get conversations", "get conversations -o json", "get conversations -o yaml", "get runs"),
        *("describe conversation chat-0", "events", "health", "doctor", "image status"),
        *("storage usage", "storage prune", "token create --operator"),
    ]
    return {
        **{command: partial(berth.cli, *command.split()) for command in commands},
        "run -d, attach": detach,
        "API: list a page of 100": partial(berth.api, "GET", "conversations?limit=100"),
        "API: ensure a known one": partial(
            berth.api, "POST", "ensure", {"platform": "slack", "id": "chat-1"}
        ),
        "API: ensure a new one, delete": create_and_delete,
        "API: patch": lambda: berth.api("PATCH", one, {"spec": {"env": {"SERIAL": str(next(serial))}}}),
        "API: take, renew, release a lease": lease,
        "API: metrics": partial(_read, berth, "/metrics"),
    }


def _read(berth: Install, path: str) -> bytes:
    return b"".join(berth.api.stream("GET", path))


def commands(bench: Bench) -> Iterator[Figure]:
    """How the other commands and routes grow from 1,000 conversations to 10,000"""
    few, many = 1000, 10_000
    with install(bench) as small, install(bench) as large:
        usual, tenfold = _jobs(small, few), _jobs(large, many)
        for job in usual:
            samples = interleave(bench.rounds(5), partial(timed, tenfold[job]), partial(timed, usual[job]))
            yield Figure(job, *samples, f"with {few:,}", kind="growth")
