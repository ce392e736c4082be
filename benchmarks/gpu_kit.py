"""Builds one folder that runs the hardware check with only Python, numpy and the driver's bindings.

python benchmarks/gpu_kit.py [ZOO.toml ...] [--target T]... [--output FOLDER]
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import dawn_dist
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect import jobs
from dawn_dist.plan.model import Reference
from dawn_dist.plan.program import Linked
from dawn_dist.runtime.check import thin

EXAMPLES = Path(__file__).parents[1] / "examples"
RUNTIME = ("__init__.py", "errors.py", "extras.py", "plan", "runtime")
MAIN = '''"""The hardware check, on each program here that this machine has a GPU for: python FOLDER [OPTIONS]"""

import sys
from pathlib import Path

from dawn_dist.runtime.check.command import main

sys.exit(main([str(Path(__file__).parent / "programs"), *sys.argv[1:]]))
'''


def build(zoos: list[Path], targets: list[str], folder: Path, store: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        if not (folder / "__main__.py").is_file() or not (folder / "programs").is_dir():
            sys.exit(f"{folder} holds something other than a kit; choose another --output")
        for part in ("programs", "dawn_dist"):
            shutil.rmtree(folder / part)
    (folder / "programs").mkdir(parents=True)
    (folder / "dawn_dist").mkdir()
    (folder / "__main__.py").write_text(MAIN)
    for name in RUNTIME:
        source, copy = Path(dawn_dist.__file__).parent / name, folder / "dawn_dist" / name
        if source.is_dir():
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, copy)
    options = ["--to", "link", "--store", str(store), "--json", *(f"--target={target}" for target in targets)]
    for zoo in zoos:
        done = subprocess.run([sys.executable, "-m", "dawn_dist", "compile", zoo, *options], stdout=subprocess.PIPE)
        if done.returncode:
            sys.exit(f"{zoo} did not compile; see dawn status --store {store}")
        outcome = json.loads(done.stdout)
        for result in outcome["results"]:
            job = jobs.find(Store.open(str(store)), result["model"], result["target"], outcome["run"])
            path = folder / "programs" / result["target"].replace(":", "-") / (result["model"] + thin.SUFFIX)
            path.parent.mkdir(exist_ok=True)
            linked, reference = job.part("link", "program", Linked), job.part("import", "reference", Reference)
            thin.write(path, linked, reference, job.store.blobs.get)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoos", nargs="*", type=Path, default=[EXAMPLES / "products.toml", EXAMPLES / "operators.toml"])
    parser.add_argument("--target", action="append", default=[], help="replaces the zoos' targets")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-kit"))
    parser.add_argument("--store", type=Path, default=Path("build/gpu-kit-store"))
    options = parser.parse_args()
    build(options.zoos, options.target, options.output, options.store)
    size = sum(path.stat().st_size for path in options.output.rglob("*") if path.is_file())
    print(f"Wrote {options.output}, {size / 2**20:.1f} MiB. Copy it to the GPU's machine, and run: python FOLDER")


if __name__ == "__main__":
    main()
