"""Small real compiles, and ways to look at a store that do not go through the code under test."""

import hashlib
import json
import re

import torch
from msgspec.structs import replace

from dawn_dist.api import compiling
from dawn_dist.artifacts.runs import ModelRequest, RunOptions
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect import artifacts, jobs, kernels, programs
from dawn_dist.scheduler import driver
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.stages.pipeline import STAGES

X = torch.linspace(-1, 1, 24).reshape(3, 8)
FOLDERS = ("runs", "jobs", "stages", "hub", "blobs", "damaged", "live")


def compile_net(url, model="net", *, seed=0, width=4, **order):
    torch.manual_seed(seed)
    store = Store.create(url)
    with store.leases.held():
        request = compiling._live(store, torch.nn.Linear(8, width), (X,), None, "cpu")
        return driver.drive(store, RunOptions(**order), (replace(request, name=model),), InProcess())


def compile_stored(url, run):
    """What `resume` does for a model whose source is gone."""
    (job,) = run.snapshot.jobs
    model = ModelRequest(job.model, {}, (job.target,), imported=job.products.pins["import"], readable=False)
    return driver.drive(Store.open(url), RunOptions(), (model,), InProcess(), parent=run.request.id)


def statuses(run):
    return [job.status for job in run.snapshot.jobs]


def blob_path(digest):
    return f"blobs/{digest[:2]}/{digest}"


def contents(store):
    """Without the marks of ownership, which differ from store to store."""
    names = (file.name for folder in FOLDERS for file in store.files.listing(folder))
    return {name: store.files.read(name) for name in names if "/.dawn-" not in name}


def copy(files, url):
    store = Store.create(url)
    for name, data in files.items():
        store.files.write(name, data)
    return store


def mentioned(files, names):
    """The blobs whose digests can be found from these files, by searching the text of each."""
    found, pending = set(), list(names)
    while pending:
        for digest in re.findall(rb"[0-9a-f]{64}", files[pending.pop()]):
            if (name := blob_path(digest.decode())) in files and name not in found:
                found.add(name)
                pending.append(name)
    return found


def blobs_by_stage(files):
    """Each stage's records, and the blobs that they list."""
    groups = {}
    for name, data in files.items():
        if name.startswith("blobs/") and data.startswith(b"{") and "key" in (record := json.loads(data)):
            digests = (hashlib.sha256(data).hexdigest(), *record["blobs"])
            groups.setdefault(record["key"]["stage"], set()).update(map(blob_path, digests))
    return groups


def open_whole(store, run, folder):
    """All that `show`, `kernels` and `export` give."""
    (job,) = run.snapshot.jobs
    stored = jobs.find(store, job.model, run=run.request.id)
    shown = [artifact.content for stage in STAGES for artifact in artifacts.read(stored, stage)]
    return shown, kernels.kernels(stored), programs.export(stored, folder / "out.dawn").size
