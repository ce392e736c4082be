"""The hub here is a server on loopback that only names its branch's commit. The files are in the download cache."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dawn_dist.artifacts.records import Record
from dawn_dist.artifacts.store import Store
from dawn_dist.plan.model import Signature
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess
from tests.frontends.imports import write
from tests.scheduler.checkpoints import save_bert

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.server.commit else 503)
        for name, value in {"X-Repo-Commit": self.server.commit, "ETag": "1", "Content-Length": 1}.items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


def drive(store, source, **options):
    order = run_options.make([source], to="import", **options)
    return driver.drive(store, order, run_options.read(order), InProcess()).snapshot


def test_a_hub_branch_stays_pinned_until_it_is_refreshed(tmp_path, monkeypatch, hub):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, store = tmp_path / "hub/models--org--net", Store.create(str(tmp_path / "store"))
    (repository / "refs").mkdir(parents=True)
    (tmp_path / "short.toml").write_text('[models.net]\nsource = "hf:org/net"\ninputs = { input_ids = "1x4xi64" }\n')

    def push(commit, seed):
        save_bert(repository / "snapshots" / commit, seed)
        (repository / "refs/main").write_text(commit)
        hub.commit = commit

    def run(source, **options):
        snapshot = drive(store, source, **options)
        (job,) = snapshot.jobs
        assert not job.failure, job.failure.output
        weights = store.pinned(job.products.pins["import"], Record).parts["weights"]
        return job.hub_commit, snapshot.counts.executed, weights

    push(OLD, 0)
    commit, _, old_weights = run("hf:org/net")
    assert commit == OLD
    push(NEW, 1)
    assert run("hf:org/net") == (OLD, 0, old_weights)
    assert run(str(tmp_path / "short.toml")) == (OLD, 1, old_weights)

    hub.commit = None
    assert "cannot refresh hf:org/net" in drive(store, "hf:org/net", refresh=True).jobs[0].failure.message
    assert run("hf:org/net") == (OLD, 0, old_weights)

    hub.commit = NEW
    (repository / "refs/main").write_text(OLD)
    commit, _, new_weights = run("hf:org/net", refresh=True)
    assert (commit, new_weights != old_weights) == (NEW, True)
    # Every model on the branch follows a refresh.
    assert run(str(tmp_path / "short.toml")) == (NEW, 1, new_weights)


def test_a_process_that_has_loaded_a_package_is_not_used_once_that_is_edited(store, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    write(site / "early-1.0.dist-info/RECORD", "sitecustomize.py,,\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    code = "import sitecustomize, torch\ndef build(): return torch.nn.ReLU(), torch.ones(sitecustomize.WIDTH)"
    source = f"{write(tmp_path / 'net.py', code)}:build"
    for width in (3, 40):
        write(site / "sitecustomize.py", f"WIDTH = {width}")
        (job,) = drive(store, source).jobs
        record = store.pinned(job.products.pins["import"], Record)
        assert store.part(record, "signature", Signature).inputs[0].shape == (width,)
    assert drive(store, source).counts.executed == 0
