"""Files of TTIR and TTGIR as sources."""

import numpy as np

from dawn_dist.inspect import jobs
from tests.triton_kernels.stored import simulated, text

SCALE = """\
tt.func public @scale(%out: !tt.ptr<f32>, %factor: f32, %x: !tt.ptr<f32>) {
  %block = tt.get_program_id y : i32
  %from = tt.addptr %x, %block : !tt.ptr<f32>, i32
  %to = tt.addptr %out, %block : !tt.ptr<f32>, i32
  %value = tt.load %from : !tt.ptr<f32>
  %scaled = arith.mulf %value, %factor : f32
  tt.store %to, %scaled : !tt.ptr<f32>
  tt.return
}
"""
X = np.arange(1, 5, dtype=np.float32)
LAUNCH = {"out": -X, "factor": np.float32(2.5), "x": X, "grid": [1, 3]}
EXPECTED = np.array([2.5, 5, 7.5, -4], np.float32)


def written(path, content, **arrays):
    path.write_text(content)
    np.savez(path.with_suffix(".npz"), **arrays)
    return path


def test_ttir_and_then_its_ttgir_are_compiled_traced_and_simulated(dawn, store, tmp_path):
    ttir = written(tmp_path / "scale.ttir", SCALE, **LAUNCH, output0=EXPECTED)
    dawn(f"compile {ttir} --target rocm:gfx90a --require simulated")
    np.testing.assert_array_equal(simulated(store, "scale", 10 * X, -2 * X), [-5, -10, -15, 40])
    (assembly,) = dawn("trace scale scale.ttir:6 --stage codegen --json")["sections"]
    assert any("v_mul_f32" in line["text"] for line in assembly["lines"])

    ttgir = text(jobs.find(store, "scale"), "schedule", "ttgir")
    file = written(tmp_path / "laid_out.ttgir", ttgir, **LAUNCH, output0=EXPECTED)
    dawn(f"compile {file} --target rocm:gfx90a --require simulated")
    assert "is for hip:gfx90a, not cuda:80" in dawn(f"compile {file} --target cuda:sm_80", status=1)


def test_the_examples_file_decides_the_status(dawn, store, tmp_path):
    def said(status, content=SCALE, **arrays):
        file = written(tmp_path / "scale.ttir", content, **arrays)
        return " ".join(dawn(f"compile {file} --target cuda:sm_80", status=status).split())

    assert "is compiled: nothing says what it should give" in said(0, **LAUNCH)
    assert "differs from the examples file" in said(1, **LAUNCH, output0=X * 2.5)
    assert "differs" in said(1, SCALE.replace("mulf", "addf"), **LAUNCH, output0=EXPECTED)
    reasons = dawn("why scale")
    assert "partition.kernel changed" in reasons
    assert "tool triton" not in reasons
    assert "needs `grid`" in said(1, x=X)
    assert "num_warps must be one integer, not [1 2] [step load]" in said(1, **LAUNCH, num_warps=[1, 2])
    assert "factor is float64[], which cannot be passed as f32" in said(1, **LAUNCH | {"factor": 2.5})
    assert "Triton cannot parse" in said(1, SCALE.replace("tt.load", "tt.lode"), **LAUNCH)
