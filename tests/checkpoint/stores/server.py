"""A real S3 server on loopback: SeaweedFS. Its S3 gateway can go away and come back, and the objects stay."""

import contextlib
import json
import socket
import subprocess
import uuid

from tests.support.lab import wait_for

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
PORTS = ("master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class S3Server:
    def __init__(self, folder):
        import s3fs

        self._folder, self._gateway = folder, None
        *others, self._port, self._grpc_port = free_ports(len(PORTS) + 2)
        self._ports = dict(zip(PORTS, others, strict=True))
        self.address = f"http://127.0.0.1:{self._port}"
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
        self._store = self._weed(
            *("server", "-filer", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=500", "-volume.max=100", "-volume.minFreeSpace=0.001"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        )
        wait_for(lambda: answers(self._ports["filer.port.grpc"]))
        self.start()
        self.files = s3fs.S3FileSystem(
            endpoint_url=self.address, key=ACCESS_KEY, secret=SECRET_KEY, use_listings_cache=False
        )
        self.files.mkdir("bucket")
        self.new_prefix()

    def _weed(self, *arguments):
        command = ["weed", f"-logdir={self._folder}", *arguments, "-ip.bind=127.0.0.1"]
        return subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def new_prefix(self):
        self.prefix = uuid.uuid4().hex

    def settings(self, **more):
        place = {"type": "s3", "bucket": "bucket", "prefix": self.prefix, "endpoint_url": self.address}
        return place | {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY} | more

    def start(self):
        if self._gateway is None:
            filer = f"-filer=127.0.0.1:{self._ports['filer.port']}.{self._ports['filer.port.grpc']}"
            ports = f"-port={self._port}", f"-port.grpc={self._grpc_port}", "-port.iceberg=0"
            self._gateway = self._weed("s3", filer, *ports, "-config=identities.json")
            wait_for(lambda: answers(self._port))

    def stop(self):
        if self._gateway is not None:
            self._gateway.kill()
            self._gateway.wait()
            self._gateway = None

    def close(self):
        self.stop()
        self._store.kill()
        self._store.wait()

    def checkpoints(self):
        """The uuids that have any file. SeaweedFS may list an emptied folder for a while."""
        paths = (path.rstrip("/").split("/") for path in self.files.find(f"bucket/{self.prefix}"))
        return {steps[4] for steps in paths if len(steps) > 5}
