"""The stores and programs that earlier commits wrote. `make.py` says how."""

import tarfile
from pathlib import Path

KEPT = Path(__file__).parent / "kept"


def unpacked(name, folder):
    with tarfile.open(KEPT / name) as packed:
        packed.extractall(folder, filter="data")
    return folder / "store"
