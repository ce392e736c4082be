"""Tells from a file's first bytes that it is not what its name says."""

import re
from pathlib import Path

from dawn_dist.errors import StageError

_ZIP, _BYTECODE, _TEXT = "a zip archive", "MLIR bytecode", "text"
_SAFETENSORS, _PROTOBUF = "a safetensors file", "a protocol buffer, such as an ONNX model"
_KINDS = (
    (rb"version https://git-lfs", "a Git LFS pointer, and not the file itself; run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype|html)", "an HTML page, as a failed download leaves"),
    (rb"PK(\x03\x04|\x05\x06)", _ZIP),
    (rb"ML\xefR", _BYTECODE),
    (rb"\x93NUMPY", "a single numpy array (.npy)"),
    (rb"(?s).{4}\x00{4}\{", _SAFETENSORS),
    (rb"\x80[\x02-\x05]", "a Python pickle"),
    (rb"\x89HDF", "an HDF5 file"),
    (rb"GGUF", "a GGUF file"),
    (rb"(?s).{4}TFL3", "a TensorFlow Lite model"),
    (rb"\x1f\x8b", "a gzip archive"),
    (rb"\x89PNG|\xff\xd8\xff", "an image"),
    (rb"\x08[\x01-\x1f]", _PROTOBUF),
    (rb"(\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x1f]*\Z)", _TEXT),
)
_EXPECTED = {
    ".onnx": ("an ONNX model", _PROTOBUF, None),
    ".pt2": ("an archive of torch.export", _ZIP),
    ".mlir": ("MLIR", _TEXT, _BYTECODE),
    ".mlirbc": ("MLIR", _TEXT, _BYTECODE),
    ".ttir": ("Triton's IR", _TEXT),
    ".ttgir": ("Triton's IR", _TEXT),
    ".npz": ("an .npz archive", _ZIP),
    ".safetensors": ("safetensors", _SAFETENSORS),
    ".bin": ("PyTorch's weights", _ZIP, "a Python pickle"),
}
"""What each should be, and what its start may look like. A protocol buffer's fields can come in any order."""


def stays_inside(name: object) -> bool:
    """Whether a name that one file gives for another leads to somewhere in the same folder."""
    return isinstance(name, str) and not name.startswith("/") and ".." not in name.split("/")


def check(path: Path) -> None:
    if path.suffix not in _EXPECTED:
        return
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise StageError(f"cannot read {path}: {error.strerror}", step="load") from None
    wanted, *allowed = _EXPECTED[path.suffix]
    found = next((kind for pattern, kind in _KINDS if re.match(pattern, start)), None) if start else "empty"
    if found not in allowed:
        what = f"text that starts {start[:24].decode(errors='replace')!r}" if found == _TEXT else found
        raise StageError(
            f"{path} should be {wanted}, but it is {what or f'data that starts {start[:8].hex()}'}", step="load"
        )
