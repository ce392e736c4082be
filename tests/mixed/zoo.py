"""A small zoo for three targets, and what a store holds of it."""

import json

TARGETS = ["cpu", "cuda:sm_90", "rocm:gfx90a"]
MODELS = ["narrow", "wide"]
FILES = {
    "zoo.toml": f"targets = {json.dumps(TARGETS)}\n"
    + "".join(f'[models.{name}]\nsource = "nets.py:{name}"\n' for name in MODELS),
    "nets.py": """\
import pathlib, torch
import layers

def narrow():
    return layers.block(int(pathlib.Path("data/width.txt").read_text())), (torch.randn(4, 16),)

def wide():
    return layers.block(48), (torch.randn(8, 16),)
""",
    "layers.py": """\
from torch import nn

def block(width):
    return nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.LayerNorm(width))
""",
    "data/width.txt": "24",
}
# A store on S3 can be reached only from inside the sandbox.
_RECORDS = """\
import json, os, msgspec
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.stages.pipeline import PIPELINE

store = Store.open(os.environ.get("DAWN_STORE", ".dawn"))
run, found = store.runs.find(None), {}
for job in run.snapshot.jobs:
    stored = StoredJob(store, run, job)
    for stage in PIPELINE:
        for kernel in [k.id for k in stored.plan.kernels] if stage.scope == "kernel" else [None]:
            if stored.pin(stage.name, kernel):
                record = found[f"{job.model} {job.target} {stage.name} {kernel}"] = stored.record(stage.name, kernel)
                for digest in record.blobs:
                    store.blobs.get(digest)
print(msgspec.json.encode(found).decode())
"""
# Every execution leaves a record among the blobs, whether or not any run came to name it.
_EXECUTIONS = """\
import json, os, fsspec

files, root = fsspec.url_to_fs(os.environ.get("DAWN_STORE", ".dawn"))
blobs = files.cat([path for path in files.find(f"{root}/blobs") if "/." not in path[len(root):]]).values()
print(json.dumps([json.loads(data) for data in blobs if data.startswith(b'{"key":')]))
"""
_BY_FOLDER = {"ops", "reads", "program"}
"""These name the source's path."""


def write(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def _printed(sandbox, script):
    done = sandbox.python(script)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def records(sandbox):
    """Those of the latest run, by model, target, stage and kernel. Every blob that they name is read and checked."""
    return {tuple(place.split()): record for place, record in _printed(sandbox, _RECORDS).items()}


def made(sandbox):
    return {
        (*place, part): digest
        for place, record in records(sandbox).items()
        for part, digest in record["parts"].items()
        if place[2] != "verify" and part not in _BY_FOLDER
    }


def executions(sandbox):
    """Every record in the store."""
    return _printed(sandbox, _EXECUTIONS)


def repeats(sandbox, after=None):
    """How many executions were of a key that had been executed before, or had ended at least `after` seconds before."""
    ends, count = {}, 0
    for record in sorted(executions(sandbox), key=lambda record: record["started"]):
        key = json.dumps(record["key"], sort_keys=True)
        count += key in ends and (after is None or record["started"] > ends[key] + after)
        ends.setdefault(key, record["started"] + record["seconds"])
    assert ends
    return count


def statuses(report):
    return {(result["model"], result["target"]): result["status"] for result in report["results"]}


ALL_WELL = {(model, target): "verified" if target == "cpu" else "simulated" for model in MODELS for target in TARGETS}
