"""SeaweedFS as an S3 server on loopback, with one bucket and one random pair of keys."""

import importlib.util
import os
import secrets
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.request import getproxies_environment

import mutual_tls
from ports import HOST, reserved_port
from supervisor import ProcessTree, Scratch, StartError

_BUCKET = "zoo"
_START_SECONDS = 120
_SERVERS = ["s3", "master", "volume", "filer"]
_PORTS = [f"{server}.port{kind}" for server in _SERVERS for kind in ("", ".grpc")]
_OPTIONS = [
    "-dir=s3",
    f"-ip={HOST}",
    f"-ip.bind={HOST}",
    "-master.telemetry=false",
    "-master.volumeSizeLimitMB=1024",
    "-volume.max=1000",
    "-volume.minFreeSpace=100MiB",
    "-filer.localSocket=filer.sock",
    "-s3",
    "-s3.localSocket=s3.sock",
    "-s3.port.iceberg=0",
]
# Its sockets in /tmp must be ours alone, and settings in the user's home folder may name other servers.
_PRIVATELY = ["/bin/sh", "-c", 'umask 077; HOME=$PWD exec "$@"', "sh"]
_NO_WEED = """\
SeaweedFS's `weed` is not on PATH. Pass --no-s3, or install it from conda-forge:
    micromamba create --prefix ~/seaweedfs --channel conda-forge seaweedfs
    export PATH="$PATH:$HOME/seaweedfs/bin"\
"""


class S3Server:
    def __init__(self, scratch: Scratch, stack: ExitStack) -> None:
        if not (weed := shutil.which("weed")):
            raise StartError(_NO_WEED)
        if not importlib.util.find_spec("s3fs"):
            raise StartError("the S3 client is missing. Pass --no-s3, or in Dawn's checkout run: pip install '.[s3]'")
        ports = {name: stack.enter_context(reserved_port()) for name in _PORTS}
        numbered = (f"-{name}={port}" for name, port in ports.items())
        self._command = [*_PRIVATELY, weed, "server", *_OPTIONS, *numbered]
        # SeaweedFS has no option to put these elsewhere.
        self._sockets = [
            Path(f"/tmp/seaweedfs-{server}-grpc-{ports[f'{server}.port.grpc']}.sock") for server in _SERVERS
        ]
        self._scratch = scratch
        self._tree: ProcessTree | None = None
        direct = getproxies_environment().get("no", HOST)
        self.variables = {
            "DAWN_STORE": f"s3://{_BUCKET}/dawn",
            "AWS_ENDPOINT_URL": f"http://{HOST}:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            # Or else botocore sends the store's traffic to the user's proxy, even for loopback.
            "no_proxy": direct if direct in ("*", HOST) else f"{direct},{HOST}",
        }
        (scratch.path / "s3").mkdir()
        mutual_tls.require(scratch.path)
        stack.callback(self.stop)

    def start(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WEED_")}
        # SeaweedFS takes the keys in its environment as its only identity, and then refuses everyone else.
        self._tree = self._tree or ProcessTree("s3", self._command, inherited | self.variables, self._scratch)

    def wait(self) -> None:
        """Waits for a write and a read to succeed: after a restart, SeaweedFS holds writes back for some 20 s."""
        assert self._tree
        deadline = time.monotonic() + _START_SECONDS
        while error := self._try_bucket():
            ended = self._tree.status(0.2) is not None
            if ended or time.monotonic() > deadline:
                failure = self._tree.failure("" if ended else error)
                self.stop()
                raise failure

    def stop(self) -> None:
        if self._tree:
            self._tree.kill()
            for socket in self._sockets:
                socket.unlink(missing_ok=True)
        self._tree = None

    def _try_bucket(self) -> str | None:
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        client = Session().create_client(
            "s3",
            region_name=self.variables["AWS_DEFAULT_REGION"],
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.variables["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.variables["AWS_SECRET_ACCESS_KEY"],
            config=Config(retries={"total_max_attempts": 1}, read_timeout=30, proxies={}, defaults_mode="standard"),
        )
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=_BUCKET)
            client.put_object(Bucket=_BUCKET, Key="ready", Body=b"yes")
            client.get_object(Bucket=_BUCKET, Key="ready")["Body"].read()
            client.delete_object(Bucket=_BUCKET, Key="ready")
        except (BotoCoreError, ClientError) as error:
            return str(error)
        return None
