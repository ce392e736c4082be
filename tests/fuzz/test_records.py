"""A store or a program with a wrong field, but right digests, is refused in Dawn's own words or is harmless."""

import json
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dawn_dist.artifacts import fsck, gc, records
from dawn_dist.artifacts.files import StoreError
from dawn_dist.artifacts.records import KernelPins, Record, Summary
from dawn_dist.artifacts.retention import Keep
from dawn_dist.artifacts.runs import RunOptions, RunRequest, Snapshot
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import DawnError, UsageError
from dawn_dist.inspect import jobs
from dawn_dist.plan import codec
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Verdict
from dawn_dist.runtime import archive
from dawn_dist.runtime.program import Program
from tests.formats import files
from tests.fuzz.mutations import raw_texts, retyped, seeded, spoilt

DEEP = b'{"other":' + b"[" * 100_000 + b"]" * 100_000 + b"}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return files.unpacked("store-1.tar.xz", tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def cache():
    with archive.opened(files.KEPT / "cache-2.dawn") as file:
        linked = file.linked()
        return json.loads(codec.encode(linked)), {digest: file.read(digest) for digest in linked.blobs()}


def load(fields, blobs):
    """The program has no launch at load, so none of its machine code runs."""

    def read(digest):
        if digest not in blobs:
            raise StoreError("no such blob")
        return blobs[digest]

    linked = codec.decode(json.dumps(fields).encode(), Linked)
    if not linked.plan.load and linked.target.kind == "cpu":
        Program(linked, read, threads=1).close()


@seeded
@given(data=st.data())
def test_a_program_with_a_wrong_field_loads_or_is_refused(cache, data):
    with suppress(DawnError):
        load(data.draw(spoilt(cache[0], raw_texts)), cache[1])


@seeded
@given(data=st.data())
def test_a_run_with_a_wrong_field_stops_no_command_with_a_traceback(folder, data):
    path = data.draw(st.sampled_from(sorted(folder.glob("runs/*/*.json"))))
    store, before = Store.open(str(folder)), path.read_bytes()
    path.write_text(json.dumps(data.draw(spoilt(json.loads(before)))))
    try:
        for command in (
            lambda: store.runs.find(path.parent.name).state,
            lambda: jobs.find(store, "net", run=path.parent.name).model,
            lambda: jobs.find(store, "net", run=path.parent.name).plan,
            lambda: gc.preview(store, Keep(last=2)),
        ):
            with suppress(DawnError):
                command()
    finally:
        path.write_bytes(before)


@seeded
@given(
    st.binary(max_size=20)
    | retyped('{"status":"verified","error":1.5,"kernels":{}}').map(lambda t: t.encode(errors="replace"))
)
@example(DEEP)
@example(b'{"status":"verified","error":1' + b"0" * 400 + b"}")
def test_bytes_that_are_no_record_are_refused(data):
    for kind in (Record, KernelPins, Summary, RunRequest, Snapshot):
        with suppress(StoreError):
            assert isinstance(records.decode(data, kind), kind)
    with suppress(codec.FormatError):
        assert isinstance(codec.decode(data, Verdict), Verdict)


def test_an_entry_that_is_nested_without_end_is_a_miss_and_is_reported(tmp_path):
    folder = files.unpacked("store-1.tar.xz", tmp_path)
    entry, store = next(folder.glob("stages/*/*")), Store.open(str(folder))
    entry.write_bytes(DEEP)
    assert store.stages.get(entry.name) is None
    assert [finding.path for finding in fsck.check(store).damage] == [str(entry.relative_to(folder))]


@seeded
@given(name=raw_texts | retyped("nightly") | retyped("20260101-000000-000abcd"))
@example(name="\udcff")
def test_a_name_that_a_run_may_have_finds_it(tmp_path_factory, name):
    runs = Store.create(str(tmp_path_factory.mktemp("runs"))).runs
    try:
        started = runs.start(RunOptions(name=name), ())
    except UsageError:
        return
    assert runs.find(name).request == started


@seeded
@given(spelling=retyped("nightly~1"))
@example(spelling="nightly~" + "9" * 5000)
def test_a_mistyped_run_is_refused_or_has_that_name(folder, spelling):
    with suppress(UsageError):
        name = Store.open(str(folder)).runs.find(spelling).request.order.name
        assert spelling.partition("~")[0] in (name, "")
