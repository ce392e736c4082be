"""The programs that `dawn lower --opt` is tested with."""

import shutil
from importlib import metadata

import pytest

TORCH_MLIR_OPT = str(metadata.distribution("torch-mlir").locate_file("torch_mlir/_mlir_libs/torch-mlir-opt"))


def mlir_opt():
    return shutil.which("mlir-opt") or pytest.skip("needs mlir-opt on PATH: it is in conda-forge's package mlir")
