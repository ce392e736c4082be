import math
import struct

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from dawn_dist.ir.mlir import llvm_text, modules

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
NUMBERS = [0.0, -0.0, 1.0, 0.1, -1 / 3, 1e-7, 6e-8, 1e-40, 65504.0, 1e30, 3.4e38, math.inf, -math.inf]


@pytest.mark.parametrize("element", TYPES)
def test_every_float_reaches_llvmlite_with_its_bits(element):
    """LLVM folds each constant to the integer of its bits, which is compared with PyTorch's."""
    values = torch.tensor([*NUMBERS, *np.random.default_rng(0).normal(size=50)], dtype=torch.float64).to(TYPES[element])
    width = values.itemsize * 8
    patterns = struct.unpack(f"{len(values)}{ {16: 'H', 32: 'I', 64: 'Q'}[width] }", values.view(torch.uint8).numpy())
    patterns += ({"f16": 0x7E00, "bf16": 0x7FC0, "f32": 0x7FC0 << 16, "f64": 0x7FF8 << 48}[element],)  # NaN
    functions = [
        f"""llvm.func @f{n}() -> {element} attributes {{passthrough = [["note", "float 0.1"]]}} {{
          %0 = llvm.mlir.constant({bits:#x} : {element}) : {element}
          llvm.return %0 : {element}
        }}"""
        for n, bits in enumerate(patterns)
    ]
    with modules.context():
        text = llvm_text.translate(modules.parse("\n".join(functions)).operation)
    assert '"float 0.1"' in text
    kind = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}[element]
    literals = [line.split()[-1] for line in text.splitlines() if line.lstrip().startswith("ret ")]
    for literal, bits in zip(literals, patterns, strict=True):
        folded = str(llvm.parse_assembly(f"@x = global i{width} bitcast ({kind} {literal} to i{width})"))
        assert int(folded.split()[-1]) % (1 << width) == bits
