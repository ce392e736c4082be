"""A transform-dialect script as a step."""

import re
from functools import partial

from torch_mlir import ir
from torch_mlir.dialects.transform import interpreter

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import modules, user_ir
from dawn_dist.ir.passes.steps import Step

_MAIN = "__transform_main"


def step(text: bytes) -> Step:
    return Step("apply-script", partial(_apply, text))


def _apply(text: bytes, module: ir.Module) -> None:
    try:
        script = user_ir.parse(text)
    except ir.MLIRError as error:
        raise StageError(f"the script is not valid: {modules.in_text(error)}") from None
    sequences = modules.find(script, "transform.named_sequence".__eq__)
    main = next((op for op in sequences if op.attributes["sym_name"].value == _MAIN), None)
    if main is None:
        raise StageError(f"the script must define transform.named_sequence @{_MAIN}")
    try:
        interpreter.apply_named_sequence(module, main, main.parent)
    except ValueError as error:
        cause = re.sub(r'at loc\("-":(\d+):\d+\)', r"line \1", str(error).rpartition("Diagnostic message")[2])
        raise StageError(f"the script failed: {' '.join(cause.split())}") from None
    module.operation.verify()
