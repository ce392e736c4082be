"""Closes SeaweedFS's inner ports, which otherwise let any user of the machine read and write the store."""

import shutil
import subprocess
from pathlib import Path

import tomli_w

from ports import HOST
from supervisor import StartError

_SERVERS = ("master", "volume", "filer")
_NEW_CERTIFICATE = (
    *("req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"),
    *("-days", "3650", "-subj", "/CN=dawn", "-addext", f"subjectAltName=IP:{HOST}"),
)


def require(folder: Path) -> None:
    """A server that starts in this private folder talks only to those who have the key that is in it."""
    if not (openssl := shutil.which("openssl")):
        raise StartError("`openssl` is not on PATH. Install it, or pass --no-s3")
    certificate, key = str(folder / "s3.crt"), str(folder / "s3.key")
    command = [openssl, *_NEW_CERTIFICATE, "-out", certificate, "-keyout", key]
    if (made := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise StartError(f"openssl made no certificate: {' '.join(made.stderr.split())}")
    # The certificate is its own authority, and all the servers are one process, so they share it.
    own = {"ca": certificate, "cert": certificate, "key": key}
    settings = {
        "grpc": {"ca": certificate, **dict.fromkeys((*_SERVERS, "s3", "client"), own)},
        "https": {**dict.fromkeys(_SERVERS, own), "client": {**own, "enabled": True}},
    }
    (folder / "security.toml").write_text(tomli_w.dumps(settings))
