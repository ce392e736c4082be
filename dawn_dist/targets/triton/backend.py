"""Triton's stages for one chip, each from text to text. Triton's own cache is neither read nor written."""

import io
import re
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import make_backend

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.ir.passes import steps
from dawn_dist.plan.binaries import ENTRY, GpuReport, KernelReport, Target, TensorMapBox
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.targets.backend import MachineCode
from dawn_dist.targets.gpu import chips, reports
from dawn_dist.targets.triton import passes, texts

_ALIGNED_POINTER = re.compile(r"(!tt\.ptr<\w+> \{tt\.divisibility = 16 : i32)\}")
_TARGET = re.compile(r'ttg\.target = "([^"]*)"')
_SWIZZLE_BYTES = (0, 32, 64, 128)


class TritonBackend:
    def __init__(self, target: Target, header: texts.Header) -> None:
        self._chip, self._header, self._is_amd = chips.of(target), header, target.kind == "rocm"
        architecture = target.chip if self._is_amd else int(target.chip.removeprefix("sm_"))
        self._backend = make_backend(GPUTarget("hip" if self._is_amd else "cuda", architecture, self._chip.warp))

    def schedule(self, kernel: str) -> dict[str, str]:
        """`ttir` after Triton's passes on it, and `ttgir`. A kernel that is TTGIR already stays as it is."""
        if _TARGET.search(kernel):
            return {"ttgir": kernel}
        if self._is_amd and (call := re.search(r'"kernel":(\d+):', "".join(re.findall(r'.*"__nv_.*', kernel)))):
            raise StageError("it calls libdevice, which Dawn reads as NVIDIA's; use tl.math", op=int(call[1]))
        if self._is_amd and self._header.under_2gb:
            kernel = _ALIGNED_POINTER.sub(r"\1, tt.pointer_range = 32 : i32}", kernel)
        module = self.parse(kernel)
        self._lower("ttir", module)
        ttir = self._text(module)
        self._lower("ttgir", module)
        return {"ttir": ttir, "ttgir": self._text(module)}

    def to_llvm_ir(self, ttgir: str) -> tuple[str, str]:
        """The LLVM dialect, and optimised LLVM IR."""
        own, stated = self._backend.target, _TARGET.search(ttgir)
        if not stated or stated[1] != f"{own.backend}:{own.arch}":
            raise StageError(f"its TTGIR is for {stated[1] if stated else 'no target'}, not {own.backend}:{own.arch}")
        module = self.parse(ttgir)
        if module.get_int_attr("ttg.num-ctas") != 1:
            raise StageError("its TTGIR has clusters of blocks, which are not supported")
        boxes = tuple(
            TensorMapBox(tuple(each["block_size"]), _SWIZZLE_BYTES[each["swizzle"]])
            for each in module.get_tensordesc_metadata() or ()
        )
        text, facts = self._lower("llir", module, num_warps=module.get_int_attr("ttg.num-warps"))
        scratch = facts["global_scratch_size"] or 0
        threads = facts["num_warps"] * self._chip.warp
        text = texts.with_hoisted_located(text)
        text = replace(self._header, shared=facts["shared"], threads=threads, scratch=scratch, tensor_maps=boxes).above(
            text, ";"
        )
        steps.report("optimise", text)
        return self._text(module), text

    def generate(self, llvm_ir: str) -> MachineCode:
        activity.begin("emit-assembly")
        stage, comment = ("amdgcn", ";") if self._is_amd else ("ptx", "//")
        return self.assemble(self._header.above(self._stage(stage)(llvm_ir, {}), comment))

    def assemble(self, assembly: str) -> MachineCode:
        header, chip = self._header, self._chip
        if header.shared > (most := chip.shared - chip.reserved_shared):
            raise StageError(
                f"it needs {header.shared} bytes of shared memory, and {chip.target.chip} has {most} for a block; "
                "lower num_stages or the block sizes"
            )
        activity.begin("assemble")
        with triton.knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as log:
            triton.knobs.nvidia.dump_ptxas_log = True
            binary = self._stage(self._backend.binary_ext)(assembly, {})

        def figure(pattern: str) -> int:
            if not (found := re.search(pattern, assembly if self._is_amd else log.getvalue())):
                raise StageError(f"Triton's assembler did not report {pattern!r}")
            return int(found[1])

        accumulators = scalars = None
        if self._is_amd:
            names = ("vgpr_count", "agpr_count", "sgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
            registers, accumulators, scalars, spills, private = (figure(rf"\.{name}: +(\d+)") for name in names)
        else:
            registers, private = figure(r"Used (\d+) registers"), figure(r"(\d+) bytes stack frame")
            spills = ceildiv(figure(r"(\d+) bytes spill stores"), 4)
        gpu = GpuReport(
            header.threads,
            header.shared,
            private,
            reports.occupancy(chip, header.threads, registers, header.shared),
            accumulators,
            scalars,
            reports.matrix_instruction(assembly),
            dynamic_shared=header.shared,
            tensor_maps=header.tensor_maps,
        )
        named = f" ({header.configuration})" if header.configuration else ""
        schedule = f"Triton {triton.__version__}{named}, {header.threads // chip.warp} warps"
        report = KernelReport(1, header.scratch, schedule, True, registers - (accumulators or 0), spills, gpu)
        return MachineCode(assembly, binary, replace(report, configuration=header.configuration))

    def parse(self, text: str) -> Any:
        activity.begin("parse")
        context = ir.context()
        ir.load_dialects(context)
        self._backend.load_dialects(context)
        # Triton parses only files, and whatever has no location takes the file's name, which must not vary.
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            Path("input").write_text(text)
            module = ir.parse_mlir_module("input", context)
        module.context = context
        return module

    def signature(self, text: str) -> tuple[list[str], bool]:
        """The types of the kernel's parameters, and whether it is TTGIR."""
        module = self.parse(text)
        if not module.has_function(ENTRY):
            raise StageError(f"it must define the function @{ENTRY}")
        kinds = module.get_function_signature(module.get_function(ENTRY))
        return list(kinds), module.get_int_attr("ttg.num-warps") is not None

    def _lower(self, stage: str, module: Any, **options: int) -> tuple[Any, dict[str, Any]]:
        facts = {"num_ctas": 1, "num_warps": options.get("num_warps")}
        with passes.one_by_one(self._backend, module, lambda: self._text(module)):
            return self._stage(stage, **options)(module, facts), facts

    def _stage(self, name: str, **options: int) -> Callable[..., Any]:
        chosen: dict[str, int] = {**self._header.options, **options}
        chosen["enable_fp_fusion"] = bool(chosen.get("enable_fp_fusion", True))
        stages: dict[str, Callable[..., Any]] = {}
        self._backend.add_stages(stages, self._backend.parse_options(chosen), Language.TRITON)
        return stages[name]

    def _text(self, module: Any) -> str:
        return self._header.above(texts.with_locations_in_place(module.str()))
