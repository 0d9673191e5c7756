"""Rows that compare the proxy with mitmproxy and tinyproxy. The client is curl, and the server nginx."""

import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from data import MIB
from engine import REPOSITORY
from install import Install, conversation, install, record
from measure import Bench, Figure, interleave, timed
from process import Argument, Failure, Program, expect, locate

APART = REPOSITORY / "target/tools/apart"
KEY = "the-real-key"
LARGE = 512 * MIB
NGINX = """
user nobody nogroup; daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
  access_log off; sendfile on; keepalive_requests 1000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server { listen 127.0.0.1:%(plain)d; root .; }
  server {
    listen 127.0.0.1:%(secure)d ssl; ssl_certificate server.pem; ssl_certificate_key server.key;
    if ($http_x_api_key != %(key)s) { return 401; }
    return 200 "data: an event\\n\\n";
  }
}
"""


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def _server(bench: Bench, port: int, *argv: Argument) -> Iterator[None]:
    env = {**bench.engine.env, "HOME": str(bench.scratch)}
    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            else:
                raise Failure(f"{argv[0]} exited")
            yield
        finally:
            server.kill()


@contextmanager
def _nginx(bench: Bench) -> Iterator[tuple[int, int]]:
    """Gives its ports for plain HTTP and for TLS. Clients trust `server.pem`."""
    plain, secure = _free_port(), _free_port()
    certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    bench.program("openssl")(*f"{certificate} {extensions} -keyout server.key -out server.pem".split())
    Path("nginx.conf").write_text(NGINX % {"plain": plain, "secure": secure, "key": KEY})
    nginx = APART / "nginx/sbin/nginx"
    with _server(bench, secure, nginx, "-e", "stderr", "-p", bench.scratch, "-c", "nginx.conf"):
        yield plain, secure


def _curl_inside(bench: Bench, berth: Install, name: str) -> Program:
    """This machine's curl, with its libraries, in a conversation. It sends `$KEY`."""
    berth.cli("wake", name)
    curl = locate("curl")
    for file in [curl, "server.pem", *re.findall(r"=> (/\S+)", bench.program("ldd")(curl))]:
        shutil.copy(file, berth.home / "Berth/slack" / name)
    script = 'exec /.berth/bin/ld-*[0-9] --library-path . ./curl -H "X-Api-Key: $KEY" "$@"'
    return berth.inside(name).then("sh", "-c", script, "curl", "-fsS", "--noproxy", "", "--http1.1")


def secrets(bench: Bench) -> Iterator[Figure]:
    """Requests that have a secret swapped in"""
    count = 3000

    def many(curl: Program) -> float:
        def send() -> None:
            answers = curl("--parallel", "--parallel-immediate", "--parallel-max", "16", f"{url}/[1-{count}]")
            expect(answers.count("an event"), count, "answers")

        return timed(send)

    def first_byte(curl: Program) -> float:
        lines = curl("--write-out", "took %{time_starttransfer}\n", f"{url}/[1-101]")
        return sorted(float(took) * 1000 for took in re.findall(r"took (\S+)", lines))[50]

    with _nginx(bench) as (_, secure):
        address, port = f"127.0.0.1:{secure}", _free_port()
        url, network = f"https://{address}", {"allowPrivate": [address]}
        bench.engine.env["SSL_CERT_FILE"] = str(bench.scratch / "server.pem")
        records = [
            record("Secret", "key", env="KEY", hosts=[address]),
            conversation("secret", network=network, secrets=["key"]),
            conversation("tunnel", network=network, env={"KEY": KEY}),
        ]
        mitmdump = [
            str(APART / "mitmproxy/bin/mitmdump"),
            "-q",
            "--listen-host",
            "127.0.0.1",
            "-p",
            str(port),
        ]
        options = ["--ssl-insecure", "--modify-headers", f"/~q/X-Api-Key/{KEY}"]
        with install(bench, *records) as berth, _server(bench, port, *mitmdump, *options):
            berth.api("PUT", "secrets/key/value", {"value": KEY})
            ours = _curl_inside(bench, berth, "secret")
            tunnel = _curl_inside(bench, berth, "tunnel").then("--cacert", "server.pem")
            theirs = bench.program("curl", "-fsSk", "--http1.1", "--proxy", f"127.0.0.1:{port}")
            samples = interleave(bench.rounds(3), partial(many, ours), partial(many, theirs))
            yield Figure(
                f"{count:,} requests with a secret, on 16 connections", *samples, "mitmproxy", target=10
            )
            opened, closed = interleave(
                bench.rounds(10), partial(first_byte, ours), partial(first_byte, tunnel)
            )
            later = [with_secret - without for with_secret, without in zip(opened, closed, strict=True)]
            yield Figure(
                "First byte with a secret, later than in a tunnel by", later, target=1, kind="amount"
            )


def tunnel(bench: Bench) -> Iterator[Figure]:
    """512 MiB through a CONNECT tunnel"""

    def download(curl: Program) -> float:
        arguments = ["--proxytunnel", "-o", os.devnull, "-w", "%{size_download}", f"http://{address}/large"]
        return timed(lambda: expect(curl(*arguments), str(LARGE), "bytes"))

    Path("large").write_bytes(os.urandom(MIB) * (LARGE // MIB))
    with _nginx(bench) as (plain, _):
        address, port = f"127.0.0.1:{plain}", _free_port()
        Path("tinyproxy.conf").write_text(f"Port {port}\nListen 127.0.0.1\nLogLevel Error\nTimeout 60\n")
        with (
            install(bench, conversation("one", network={"allowPrivate": [address]})) as berth,
            _server(bench, port, "tinyproxy", "-d", "-c", "tinyproxy.conf"),
        ):
            ours = partial(download, _curl_inside(bench, berth, "one"))
            theirs = partial(download, bench.program("curl", "-fsS", "--proxy", f"127.0.0.1:{port}"))
            yield Figure(
                "512 MiB through a tunnel", *interleave(bench.rounds(5), ours, theirs), "tinyproxy", target=3
            )
