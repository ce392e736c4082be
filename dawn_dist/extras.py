"""The libraries that only some sources, targets and stores need, and the command that installs them.

A command names the libraries and never Dawn. Dawn is in no index, where its name could mean a stranger's package, and
to name it would also add the whole compiler to a machine that has only the runtime.
"""

import importlib.util
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder

from dawn_dist.errors import StageError, UsageError

_TORCH = {"torch": "torch>=2.13,<2.14", "sympy": "sympy>=1.14"}
_HUB = {"huggingface_hub": "huggingface-hub>=2.8", "safetensors": "safetensors>=0.8"}
_ZIG = {"ziglang": "ziglang>=0.17"}

EXTRAS: Mapping[str, Mapping[str, str]] = {
    "torch": _TORCH,
    "hub": _HUB,
    "hf": _TORCH | _HUB | {"transformers": "transformers>=5.27,<6"},
    "onnx": {"onnx": "onnx>=1.24,<2", "onnxruntime": "onnxruntime>=1.32,<2"},
    "jax": {"jax": "jax>=0.10,<0.11"},
    "mlir": {},
    "cuda": {"nvidia.cuda_nvcc": "nvidia-cuda-nvcc-cu12>=12.9,<13"},
    "rocm": _ZIG,
    "asm": _ZIG,
    "cuda-run": {"cuda.bindings": "cuda-bindings>=12.9,<14"},
    "rocm-run": {"rocm.bindings": "rocm-bindings-hip>=10,<11"},
    "triton": {"triton": "triton>=3.9,<3.10"},
    "s3": {"s3fs": "s3fs>=2026.9"},
    "page": {},
}
"""Each one's modules, with their requirements as in `pyproject.toml`. A worker has this file, but not that one."""


def require(extra: str, purpose: str = "this source") -> None:
    if modules := missing(extra):
        raise StageError(f"{purpose} needs {' and '.join(modules)}; {advice(extra)}")


def missing(extra: str) -> list[str]:
    return [module for module in EXTRAS[extra] if not _is_installed(module)]


@contextmanager
def needing_compiler() -> Iterator[None]:
    """For the imports that fail where only the runtime is installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed, so Dawn can only load programs here; install it again without --no-deps"
        ) from None


def advice(extra: str) -> str:
    """The end of an error's message."""
    return f"install the extra [{extra}] with: {install_command(EXTRAS[extra].values())}"


def install_command(arguments: Iterable[str]) -> str:
    """For this very Python, since the `pip` on PATH may belong to another."""
    python, wanted = shlex.quote(sys.executable), shlex.join(arguments)
    # Asking every finder for pip would turn off setuptools' own, and a later import of setuptools would then fail.
    if PathFinder.find_spec("pip"):
        return f"{python} -m pip install {wanted}"
    if shutil.which("uv"):
        return f"uv pip install --python {python} {wanted}"
    return f"{python} -m ensurepip && {python} -m pip install {wanted}"


def _is_installed(module: str) -> bool:
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        return False
    # Any folder on the path that is called `onnx` or `jax` looks like a namespace package of that name.
    return spec is not None and (spec.origin is not None or "." in module)
