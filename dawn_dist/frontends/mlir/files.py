"""Reads MLIR as text, as bytecode or as a portable artifact of StableHLO."""

import re
from pathlib import Path

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.frontends.mlir import entry
from dawn_dist.ir.mlir import modules, user_ir
from dawn_dist.plan import limits

_PORTABLE = re.compile(user_ir.BYTECODE + rb".StableHLO_v([\d.]+)", re.DOTALL)
_DIALECTS = {"torch": "torch", "stablehlo": "stablehlo", "chlo": "stablehlo", "tosa": "tosa"}


def read(path: Path) -> ir.Module:
    activity.begin("load")
    if excess := limits.size_excess(path.stat().st_size, limits.MLIR_FILE_BYTES):
        raise StageError(f"{path} {excess}", step="load")
    data = path.read_bytes()
    if portable := _PORTABLE.match(data):
        try:
            return user_ir.checked(_stablehlo.deserialize_portable_artifact(ir.Context.current, data))
        except ValueError:
            raise StageError(
                f"{path} is a portable artifact of StableHLO {portable[1].decode()} that is cut short, damaged or too "
                f"new; Dawn reads up to {_stablehlo.get_current_version()}",
                step="load",
            ) from None
    try:
        return user_ir.parse(data)
    except ir.MLIRError as error:
        is_bytecode = data.startswith(user_ir.BYTECODE)
        what = (
            "is MLIR bytecode that is cut short, damaged or of another version" if is_bytecode else "is not valid MLIR"
        )
        cause = modules.in_text(error) if error.error_diagnostics else error
        raise StageError(f"{path} {what}: {cause}", step="load") from None


def dialect(module: ir.Module) -> str:
    """Each lowering also takes the ops of `func`, `arith`, `tensor` and `scf`."""
    names = {op.name.partition(".")[0] for op in modules.find(module, bool)}
    arguments = entry.body(module).arguments
    names |= {"torch" for argument in arguments if str(argument.type).startswith("!torch.")}
    found = sorted({_DIALECTS[name] for name in names & _DIALECTS.keys()})
    if len(found) > 1:
        raise StageError(f"the module mixes the dialects {' and '.join(found)}; lower it to one of them", step="load")
    return found[0] if found else "linalg"
