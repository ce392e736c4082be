"""Makes the kept stores and programs: `python -m tests.formats.make COMMIT OUTPUT...`, on x86-64 Linux.

Each output is a `store-N.tar.xz`, a `net-N.dawn`, a `cache-N.dawn` or a `product-N.dawn`, and is written by the Dawn of
that commit. When a format gets a new version, add files beside the old ones, which never change. A store names its
host, its user, its sources and the Python environment, so Dawn runs under a neutral name and in a neutral folder.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import onnx

from tests.formats import models

PLACE = Path("/tmp/dawn-formats")
_APART = ["unshare", "--uts", "--net", "sh", "-c", 'hostname host && ip link set lo up && exec "$@"', "--"]
_TARGET = "--target cpu:x86-64-v3"


def dawn(words, status=0):
    command = [*_APART, PLACE / "venv/bin/python", "-m", "dawn_dist", *words.split()]
    environment = {"PATH": os.environ["PATH"], "HOME": str(PLACE), "LOGNAME": "user", "ORT_DISABLE_TELEMETRY": "1"}
    assert subprocess.run(command, cwd=PLACE, env=environment).returncode == status


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def make_store(output):
    dawn(f"compile net.onnx {_TARGET} --name nightly")
    dawn("rerun net --from schedule --set llvm.last=cse --name again")
    dawn(f"compile broken.onnx {_TARGET} --name nightly", status=1)
    with tarfile.open(output, "w:xz") as packed:
        packed.add(PLACE / ".dawn", "store", filter=anonymous)


def make_program(model, output):
    dawn(f"compile {model}.onnx {'--target cuda:sm_90' if model == 'product' else _TARGET} --store other")
    dawn(f"export {model} -o {output} --store other")


def main(commit, *outputs):
    PLACE.mkdir()
    try:
        code = subprocess.check_output(["git", "archive", commit, "dawn_dist"])
        with tarfile.open(fileobj=io.BytesIO(code)) as files:
            files.extractall(PLACE, filter="data")
        (PLACE / "venv").symlink_to(sys.prefix)
        for name in ("net", "cache", "product", "broken"):
            onnx.save(onnx.parser.parse_model(getattr(models, name.upper())), PLACE / f"{name}.onnx")
        for output in (Path(output).resolve() for output in outputs):
            if (kind := output.name.partition("-")[0]) == "store":
                make_store(output)
            else:
                make_program(kind, output)
    finally:
        shutil.rmtree(PLACE)


if __name__ == "__main__":
    main(*sys.argv[1:])
