"""HTTP over a Unix socket. `http.client` takes long enough over headers to show in a warm turn."""

import json
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from process import Failure


class Client:
    """One connection, kept alive."""

    def __init__(self, path: Path, root: str = "/") -> None:
        self.root = root
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            self.file = connection.makefile("rwb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def __call__(self, method: str, path: str, body: object = None) -> Any:
        return json.loads(b"".join(self.stream(method, path, body)) or "null")

    def stream(self, method: str, path: str, body: object = None) -> Iterator[bytes]:
        """Sends a request and waits for a successful answer, whose body is read on demand."""
        content = "" if body is None else json.dumps(body)
        kind = "merge-patch+json" if method == "PATCH" else "json"
        root = "" if path.startswith("/") else self.root
        self.file.write(
            f"{method} {root}{path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n"
            f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        self.file.flush()
        status = int(self._line().split()[1])
        headers = dict(line.lower().split(b": ", 1) for line in iter(self._line, b""))
        pieces = iter(()) if status == 204 else self._body(headers)
        if status >= 300:
            raise Failure(f"{method} {path} answered {status}: {b''.join(pieces).decode():.500}")
        return pieces

    def _line(self) -> bytes:
        if line := self.file.readline():
            return line.rstrip()
        raise Failure("the server closed the connection")

    def _body(self, headers: dict[bytes, bytes]) -> Iterator[bytes]:
        if b"transfer-encoding" not in headers:
            yield self.file.read(int(headers.get(b"content-length", -1)))
            return
        while size := int(self._line(), 16):
            yield self.file.read(size + 2)[:-2]
        self._line()
