"""What Kubernetes leaves to add-ons, for scripts/cluster: a volume provisioner and a NetworkPolicy enforcer."""

import json
import logging
import shutil
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from typing import Any
from urllib.request import Request, urlopen

Object = dict[str, Any]

PROVISIONER = "berth.test/local"
CLAIMS = "/api/v1/persistentvolumeclaims"
VOLUMES = "/api/v1/persistentvolumes"
PODS = "/api/v1/pods"
NAMESPACES = "/api/v1/namespaces"
POLICIES = "/apis/networking.k8s.io/v1/networkpolicies"


class Api:
    def __init__(self, cluster: Path) -> None:
        config = json.loads((cluster / "kubeconfig").read_text())
        self.server = config["clusters"][0]["cluster"]["server"]
        self.token = config["users"][0]["user"]["token"]
        self.tls = ssl.create_default_context(cafile=cluster / "ca.crt")

    def open(self, method: str, path: str, body: Object | None = None, accept: str = "") -> HTTPResponse:
        headers = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
            "Accept": f"application/json{accept}",
        }
        data = json.dumps(body).encode() if body else None
        response: HTTPResponse = urlopen(
            Request(self.server + path, data, headers, method=method), context=self.tls
        )
        return response

    def items(self, path: str, accept: str = "") -> list[Object]:
        with self.open("GET", path, accept=accept) as response:
            return json.load(response)["items"] or []

    def metadata(self, path: str) -> list[Object]:
        items = self.items(path, ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1")
        return [item["metadata"] for item in items]

    def follow(self, paths: list[str], reconcile: Callable[[], None]) -> None:
        """Reconciles after each burst of changes under these paths, and again after a failure."""
        changed = threading.Event()

        def watch(path: str) -> None:
            with self.open("GET", f"{path}?watch=1&resourceVersion=0") as events:
                changed.set()
                for _ in events:
                    changed.set()

        def work() -> None:
            changed.wait()
            changed.clear()
            try:
                reconcile()
            except Exception:
                changed.set()
                raise

        for path in paths:
            threading.Thread(target=forever, args=(watch, path)).start()
        threading.Thread(target=forever, args=(work,)).start()


def forever(step: Callable[..., None], *arguments: str) -> None:
    while True:
        try:
            step(*arguments)
        except Exception:
            logging.getLogger(__name__).exception("%s failed, and will be tried again", step.__name__)
            time.sleep(0.5)
        time.sleep(0.05)


class Provisioner:
    """Gives each claim a folder on the node that the scheduler chose, and removes it with the claim."""

    def __init__(self, api: Api, cluster: Path) -> None:
        self.api = api
        self.cluster = cluster
        default = {"storageclass.kubernetes.io/is-default-class": "true"}
        storage_class = {
            "metadata": {"name": "local", "annotations": default},
            "provisioner": PROVISIONER,
            "volumeBindingMode": "WaitForFirstConsumer",
        }
        api.open("POST", "/apis/storage.k8s.io/v1/storageclasses", storage_class).close()

    def reconcile(self) -> None:
        volumes = {volume["metadata"]["name"]: volume for volume in self.api.items(VOLUMES)}
        for claim in self.api.items(CLAIMS):
            name = f"pvc-{claim['metadata']['uid']}"
            notes = claim["metadata"].get("annotations", {})
            node = notes.get("volume.kubernetes.io/selected-node")
            ours = notes.get("volume.kubernetes.io/storage-provisioner") == PROVISIONER
            if ours and node and name not in volumes:
                self.provision(name, claim, node)
        for name, volume in volumes.items():
            ours = (
                volume["metadata"].get("annotations", {}).get("pv.kubernetes.io/provisioned-by")
                == PROVISIONER
            )
            released = volume["status"].get("phase") == "Released"
            if ours and released and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete":
                for folder in self.cluster.glob(f"node-*/volumes/{name}"):
                    shutil.rmtree(folder)
                self.api.open("DELETE", f"{VOLUMES}/{name}").close()

    def provision(self, name: str, claim: Object, node: str) -> None:
        folder = self.cluster / node / "volumes" / name
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        volume = {
            "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}},
            "spec": {
                "storageClassName": claim["spec"]["storageClassName"],
                "accessModes": claim["spec"]["accessModes"],
                "capacity": claim["spec"]["resources"]["requests"],
                "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
                "persistentVolumeReclaimPolicy": "Delete",
                "local": {"path": str(folder)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
            },
        }
        self.api.open("POST", VOLUMES, volume).close()


def selects(selector: Object, metadata: Object) -> bool:
    labels = metadata.get("labels", {})

    def holds(term: Object) -> bool:
        found = labels.get(term["key"]) in term["values"] if term.get("values") else term["key"] in labels
        return found == (term["operator"] in ("In", "Exists"))

    wanted: Object = selector.get("matchLabels", {})
    return wanted.items() <= labels.items() and all(map(holds, selector.get("matchExpressions", [])))


def one_of(field: str, addresses: list[str]) -> str:
    return f"ip {field} {{ {', '.join(addresses)} }}"


def port_matches(rule: Object) -> Iterator[str]:
    """Named ports match nothing."""
    if not rule.get("ports"):
        yield ""
    for entry in rule.get("ports", []):
        protocol, first = entry["protocol"].lower(), entry.get("port")
        if first is None:
            yield f"meta l4proto {protocol}"
        elif isinstance(first, int):
            last = entry.get("endPort", first)
            yield f"{protocol} dport {first}" + (f"-{last}" if last > first else "")


class Enforcer:
    """Keeps the same nftables rules on every node. As usual, a Pod's own node is exempt."""

    def __init__(self, api: Api, cluster: Path) -> None:
        self.api = api
        self.cluster = cluster
        self.lock = threading.Lock()
        self.uids: dict[str, str] = {}
        self.pods: dict[str, Object] = {}
        self.namespaces: dict[str, Object] = {}
        self.applied = ""

    def admit(self, address: str, uid: str) -> None:
        with self.lock:
            self.uids[address] = uid
        self.reconcile()

    def reconcile(self) -> None:
        with self.lock:
            if not self.uids:
                return
            by_uid = {pod["uid"]: pod for pod in self.api.metadata(PODS)}
            self.pods = {address: by_uid[uid] for address, uid in self.uids.items() if uid in by_uid}
            self.namespaces = {namespace["name"]: namespace for namespace in self.api.metadata(NAMESPACES)}
            rules = self.table(self.api.items(POLICIES))
            if rules != self.applied:
                self.apply(rules)
                self.applied = rules

    def apply(self, rules: str) -> None:
        # A lost node has no pid file.
        for pid in self.cluster.glob("node-*/pid"):
            netns = f"/proc/{pid.read_text().strip()}/ns/net"
            subprocess.run(
                ["nsenter", f"--net={netns}", "nft", "-f", "-"], input=rules, text=True, check=True
            )

    def table(self, policies: list[Object]) -> str:
        lines = ["table ip pods", "delete table ip pods", "table ip pods {"]
        for direction in ("Ingress", "Egress"):
            lines += [f"chain {direction} {{", "type filter hook forward priority 0"]
            lines += ["ct state established,related accept", *self.chain(direction, policies), "}"]
        return "\n".join([*lines, "}\n"])

    def chain(self, direction: str, policies: list[Object]) -> Iterator[str]:
        own, other, key = ("daddr", "saddr", "from") if direction == "Ingress" else ("saddr", "daddr", "to")
        # A deleted Pod's processes may linger, and must not gain the network.
        isolated = self.uids.keys() - self.pods.keys()
        for policy in policies:
            spec, namespace = policy["spec"], policy["metadata"]["namespace"]
            subjects = self.addresses({"podSelector": spec.get("podSelector", {})}, namespace)
            if not subjects or direction not in spec["policyTypes"]:
                continue
            isolated.update(subjects)
            for rule in spec.get(direction.lower(), []):
                for peer in self.peer_matches(other, rule.get(key, []), namespace):
                    for port in port_matches(rule):
                        yield f"{one_of(own, subjects)} {peer} {port} accept"
        if isolated:
            yield f"{one_of(own, sorted(isolated))} drop"

    def peer_matches(self, field: str, peers: list[Object], namespace: str) -> Iterator[str]:
        if not peers:
            yield ""
        for peer in peers:
            if block := peer.get("ipBlock"):
                # Pods have no IPv6.
                if ":" not in block["cidr"]:
                    exceptions = (f"ip {field} != {cidr}" for cidr in block.get("except", []))
                    yield " ".join([f"ip {field} {block['cidr']}", *exceptions])
            elif addresses := self.addresses(peer, namespace):
                yield one_of(field, addresses)

    def addresses(self, peer: Object, namespace: str) -> list[str]:
        scope = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": namespace}})
        return [
            address
            for address, pod in self.pods.items()
            if selects(scope, self.namespaces.get(pod["namespace"], {}))
            and selects(peer.get("podSelector", {}), pod)
        ]


def main(cluster: Path) -> None:
    api = Api(cluster)
    enforcer = Enforcer(api, cluster)

    class Plugin(BaseHTTPRequestHandler):
        """Answers a node's CNI call once the new Pod is covered. With enforcement off, no node calls."""

        def do_POST(self) -> None:
            result = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prevResult"]
            arguments = dict(pair.split("=", 1) for pair in self.headers["Cni-Args"].split(";"))
            enforcer.admit(result["ips"][0]["address"].split("/")[0], arguments["K8S_POD_UID"])
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps(result).encode())

    class Server(ThreadingUnixStreamServer):
        request_queue_size = 512

    with Server(str(cluster / "hub/policy.sock"), Plugin) as server:
        api.follow([PODS, NAMESPACES, POLICIES], enforcer.reconcile)
        api.follow([CLAIMS, VOLUMES], Provisioner(api, cluster).reconcile)
        server.serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
