"""Pushes a tar to the registry of scripts/cluster, and prints the image's digest.

Arguments: REGISTRY NAME TAR [COMMAND...]. The same tar always gives the same digest.
"""

import gzip
import hashlib
import json
import platform
import sys
import tarfile
from pathlib import Path
from urllib.request import Request, urlopen

OCI = "application/vnd.oci.image"


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def split(name: str) -> tuple[str, str]:
    """The repository and tag that a node asks its mirror for."""
    *parents, last = name.split("/")
    last, _, tag = last.partition(":")
    if not parents:
        parents = ["library"]
    elif parents[0] == "localhost" or {".", ":"} & set(parents[0]):
        del parents[0]
    return "/".join([*parents, last]), tag or "latest"


def unpack(path: Path, command: list[str]) -> tuple[bytes, list[bytes]]:
    """The configuration and layers of a saved image, or of a new one that holds a root file system."""
    with tarfile.open(path) as tar:

        def read(name: str) -> bytes:
            file = tar.extractfile(name)
            assert file, f"{name} in {path} is not a file"
            return file.read()

        if "manifest.json" in tar.getnames():
            image = json.loads(read("manifest.json"))[0]
            return read(image["Config"]), [decompress(read(layer)) for layer in image["Layers"]]
    layer = decompress(path.read_bytes())
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Cmd": command, "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
    }
    return json.dumps(config).encode(), [layer]


def decompress(content: bytes) -> bytes:
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def put(url: str, content: bytes, media_type: str) -> None:
    urlopen(Request(url, content, {"Content-Type": media_type}, method="PUT")).close()


def upload(repository: str, content: bytes, media_type: str) -> dict[str, object]:
    with urlopen(Request(f"{repository}/blobs/uploads/", method="POST")) as started:
        put(f"{started.headers['Location']}&digest={digest(content)}", content, "application/octet-stream")
    return {"mediaType": media_type, "digest": digest(content), "size": len(content)}


def main(registry: str, name: str, tar: str, *command: str) -> None:
    path, tag = split(name)
    repository = f"http://{registry}/v2/{path}"
    config, layers = unpack(Path(tar), list(command or ["/bin/sh"]))
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": upload(repository, config, f"{OCI}.config.v1+json"),
        "layers": [upload(repository, layer, f"{OCI}.layer.v1.tar") for layer in layers],
    }
    content = json.dumps(manifest).encode()
    put(f"{repository}/manifests/{tag}", content, f"{OCI}.manifest.v1+json")
    print(digest(content))


if __name__ == "__main__":
    main(*sys.argv[1:])
