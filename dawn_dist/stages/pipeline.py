"""Every stage, in order, with what it reads and writes. Importing this loads no compiler."""

from dataclasses import dataclass
from enum import StrEnum


class Scope(StrEnum):
    """What a stage runs once for."""

    MODEL = "model"
    JOB = "job"
    KERNEL = "kernel"


@dataclass(frozen=True)
class Stage:
    name: str
    scope: Scope
    module: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    """The first is the stage's main text. `kernel` stands for one part `kernel/ID` for each kernel."""
    tools: tuple[str, ...]
    """The distributions whose versions enter its key."""
    is_traced: bool = False
    """It may read what no key covers. Its part `reads` says what it did, and is checked before it is reused."""


_MLIR, _LLVM, _NUMPY = "torch-mlir", "llvmlite", "numpy"
# A backend loads all three. numpy folds constants and spells floats, so it too shapes the IR.
_BACKEND = (_MLIR, _LLVM, _NUMPY)

# fmt: off
PIPELINE = (
    Stage("import", Scope.MODEL, "dawn_dist.stages.import_",
          reads=(),
          writes=("ir", "signature", "ops", "weights", "reference", "reads"), tools=(_MLIR,), is_traced=True),
    Stage("linalg", Scope.MODEL, "dawn_dist.stages.linalg",
          reads=("import.ir",),
          writes=("ir", "printed"), tools=(_MLIR, _NUMPY)),
    Stage("partition", Scope.JOB, "dawn_dist.stages.partition",
          reads=("linalg.ir", "import.signature"),
          writes=("kernel", "plan"), tools=_BACKEND),
    Stage("schedule", Scope.KERNEL, "dawn_dist.stages.schedule",
          reads=("partition.kernel",),
          writes=("ir", "ttir", "ttgir", "printed"), tools=_BACKEND),
    Stage("llvm", Scope.KERNEL, "dawn_dist.stages.llvm",
          reads=("schedule.ir",),
          writes=("ir", "dialect", "printed"), tools=_BACKEND),
    Stage("codegen", Scope.KERNEL, "dawn_dist.stages.codegen",
          reads=("llvm.ir",),
          writes=("assembly", "binary", "report"), tools=_BACKEND),
    Stage("link", Scope.JOB, "dawn_dist.stages.link",
          reads=("partition.plan", "codegen.binary", "codegen.report", "import.weights", "import.ops"),
          writes=("program",), tools=(_LLVM, _NUMPY, "pyelftools")),
    Stage("verify", Scope.JOB, "dawn_dist.stages.verify",
          reads=("link.program", "import.reference", "partition.kernel", "llvm.ir"),
          writes=("report",), tools=_BACKEND),
)

# With `--tune`, these choose a contraction's tile. Between them, each candidate goes from `schedule` to `codegen`.
CANDIDATES, TUNE = TUNING = (
    Stage("candidates", Scope.KERNEL, "dawn_dist.stages.candidates",
          reads=("partition.kernel",),
          writes=("tiles",), tools=_BACKEND),
    Stage("tune", Scope.KERNEL, "dawn_dist.stages.tune",
          reads=("partition.kernel", "codegen.binary", "codegen.report"),
          writes=("report",), tools=_BACKEND),
)

# `dawn lower` runs these in place of the pipeline, the second once for each pass.
PARSE = Stage("parse", Scope.MODEL, "dawn_dist.stages.lower.parse",
              reads=(),
              writes=("ir", "generic", "ops", "reads"), tools=(_MLIR,), is_traced=True)
LOWER = Stage("lower", Scope.MODEL, "dawn_dist.stages.lower",
              reads=("parse.generic",),
              writes=("ir", "generic", "step", "reads"), tools=(_MLIR,), is_traced=True)
# fmt: on

STAGES = {stage.name: stage for stage in PIPELINE}
RECORDED = {stage.name: stage for stage in (*PIPELINE[:3], *TUNING, *PIPELINE[3:])}
"""All that a compiled job may have records of."""
LOWERING = {stage.name: stage for stage in (PARSE, LOWER)}

# These run as stages do, when a command asks for them, and are never cached.
EDITING = Stage("edit", Scope.JOB, "dawn_dist.stages.edit", reads=(), writes=(), tools=_BACKEND)
BENCH = Stage("bench", Scope.JOB, "dawn_dist.stages.bench", reads=(), writes=("timing",), tools=())
