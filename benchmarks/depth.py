"""How compile time grows with a model's depth, from ONNX and from PyTorch.

    python benchmarks/depth.py [--layers 12] [--factor 10] [--only onnx]

Each figure is a whole `dawn compile --to link` of a narrow transformer into an empty store. The stages' times are
given too, since starting up would hide work that grows faster than the model. Exits with 1 if the deep model takes
more than `factor` times as long.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from dawn_dist.artifacts.records import Record
from dawn_dist.artifacts.store import Store

WIDTH, HEADS, LENGTH = 64, 4, 32
STAGES = ("import", "linalg", "partition", "link")
"""Those that see the whole model. Its kernels are the same at any depth."""

LLAMA = """
import torch, transformers

def build():
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size={width}, intermediate_size=4 * {width}, num_attention_heads={heads},
        num_hidden_layers={layers}, use_cache=False,
    )
    return transformers.LlamaModel(config).eval(), (torch.randint(256, (1, {length})),)
"""
LAYER = """
    n# = LayerNormalization(x#, gain#)
    q# = MatMul(n#, wq#)  qh# = Reshape(q#, heads)  qt# = Transpose<perm=[0, 2, 1, 3]>(qh#)
    k# = MatMul(n#, wk#)  kh# = Reshape(k#, heads)  kt# = Transpose<perm=[0, 2, 3, 1]>(kh#)
    v# = MatMul(n#, wv#)  vh# = Reshape(v#, heads)  vt# = Transpose<perm=[0, 2, 1, 3]>(vh#)
    s# = MatMul(qt#, kt#)  p# = Softmax(s#)  a# = MatMul(p#, vt#)
    at# = Transpose<perm=[0, 2, 1, 3]>(a#)  af# = Reshape(at#, flat)  o# = MatMul(af#, wo#)  r# = Add(x#, o#)
    u# = MatMul(r#, wu#)  g# = Gelu(u#)  d# = MatMul(g#, wd#)  x@ = Add(r#, d#)
"""


def write_onnx(folder: Path, layers: int) -> str:
    body = "".join(LAYER.replace("#", str(n)).replace("@", str(n + 1)) for n in range(layers))
    kind = f"float[1, {LENGTH}, {WIDTH}]"
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> net ({kind} x0) => ({kind} x{layers}) {{ {body} }}'
    )
    shapes = {"gain": (WIDTH,)} | {f"w{name}": (WIDTH, WIDTH) for name in "qkvoud"}
    chance = np.random.default_rng(0)
    arrays = {"heads": np.array([1, LENGTH, HEADS, -1]), "flat": np.array([1, LENGTH, WIDTH])}
    for layer in range(layers):
        arrays |= {f"{name}{layer}": chance.random(shape, np.float32) / WIDTH for name, shape in shapes.items()}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, folder / "net.onnx")
    return f"{folder}/net.onnx"


def write_pytorch(folder: Path, layers: int) -> str:
    (folder / "net.py").write_text(LLAMA.format(width=WIDTH, heads=HEADS, length=LENGTH, layers=layers))
    return f"{folder}/net.py:build"


WRITERS = {"onnx": write_onnx, "pytorch": write_pytorch}


def measure(frontend: str, layers: int) -> list[float]:
    """The seconds of the whole command, and then of each of `STAGES`."""
    with tempfile.TemporaryDirectory() as folder:
        source = WRITERS[frontend](Path(folder), layers)
        command = [sys.executable, "-m", "dawn_dist", "compile", source, "--to=link", f"--store={folder}/store"]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        store = Store.open(f"{folder}/store")
        (job,) = store.runs.find(None).snapshot.jobs
        return [seconds, *(store.pinned(job.products.pins[stage], Record).seconds for stage in STAGES)]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--layers", type=int, default=12)
    arguments.add_argument("--factor", type=int, default=10)
    arguments.add_argument("--only", choices=WRITERS)
    options = arguments.parse_args()
    print("| From | Layers | Whole command, s |", " | ".join(f"`{stage}`" for stage in STAGES), "|")
    print("|---|" + "--:|" * (2 + len(STAGES)))
    worst = 0.0
    for frontend in [options.only] if options.only else WRITERS:
        rows = {layers: measure(frontend, layers) for layers in (options.layers, options.layers * options.factor)}
        ratios = [deep / shallow for shallow, deep in zip(*rows.values(), strict=True)]
        for label, row in (*rows.items(), ("ratio", ratios)):
            print(f"| {frontend} | {label} |", " | ".join(f"{figure:.2f}" for figure in row), "|", flush=True)
        worst = max(worst, ratios[0])
    sys.exit(worst > options.factor)


if __name__ == "__main__":
    main()
