"""A stale import is the worst fault, and a needless one the second worst. Each test looks for both."""

import base64
import ctypes
import hashlib
import os
import pickle
import py_compile
import re
import shutil
import socket
import struct
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.frontends.deps import reads
from dawn_dist.frontends.deps.reads import changed
from dawn_dist.frontends.deps.recorder import Recorder
from dawn_dist.frontends.deps.tracing.abi import ABIS
from dawn_dist.frontends.pytorch.loading import load
from dawn_dist.plan import codec
from tests.frontends.imports import in_child, write

TEMPLATE = """
import ctypes, datetime, glob, logging, os, pathlib, signal, socket, subprocess, sys, tempfile, threading, time
import numpy as np, safetensors.numpy, torch

def build():
    value = 0
{body}
    return torch.nn.Identity(), torch.tensor(value)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path


def watch(source, before):
    if before:
        before()
    recorder = Recorder()
    recorder.trace()
    value = load(source).args[0].item()
    return recorder.finish(None), value


def record(body, expected=0, before=None):
    write(Path("net.py"), TEMPLATE.format(body=textwrap.indent(textwrap.dedent(body), "    ")))
    recorded, value = in_child(watch, read_models(["net.py:build"])[0].source, before)
    assert value == expected
    return codec.decode(codec.encode(recorded), reads.Reads)


def edit_in_disguise(path, data):
    """The same size, the same mtime and the same inode."""
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def save_safetensors(name):
    safetensors.numpy.save_file({"w": np.ones(4)}, name)


def save_raw(name):
    np.ones(4).tofile(name)


@pytest.mark.parametrize(
    ("save", "expression"),
    [
        (save_raw, "pathlib.Path(__file__).with_name('w.npy').read_bytes()"),
        (save_raw, "here = os.open('.', os.O_RDONLY); os.chdir('/'); os.open('w.npy', os.O_RDONLY, dir_fd=here)"),
        (save_raw, "ctypes.PyDLL(None).fopen(b'w.npy', b'r')"),
        (save_raw, "open('/proc/self/cwd/w.npy')"),
        (save_raw, "reader = threading.Thread(target=open, args=['w.npy']); reader.start(); reader.join()"),
        (save_raw, "subprocess.run(['sh', '-c', 'cd .. && cat $0/w.npy | cat >/dev/null', os.getcwd()], check=True)"),
        (save_raw, "list(torch.utils.data.DataLoader(['w.npy'], num_workers=1, collate_fn=lambda b: np.fromfile(*b)))"),
        (save_raw, "with tempfile.TemporaryDirectory() as t: os.symlink(os.getcwd(), f'{t}/l'); open(f'{t}/l/w.npy')"),
        (save_raw, "torch.from_file('w.npy', size=4)"),
        (lambda name: torch.save(torch.ones(4), name), "torch.load('w.npy', mmap=True)"),
        (save_safetensors, "safetensors.numpy.load_file('w.npy')"),
    ],
)
def test_a_data_file_is_followed_however_it_is_read(folder, save, expression):
    save("w.npy")
    recorded = record(expression)
    path = folder / "w.npy"
    path.touch()
    write(folder / "unrelated.py", "")
    assert changed(recorded) is None
    edit_in_disguise(path, path.read_bytes()[:-1] + b"\x07")
    assert changed(recorded) == f"{path} changed"
    path.unlink()
    assert changed(recorded) == f"{path} was removed"


def test_nothing_is_hashed_while_stat_is_the_same(folder, monkeypatch):
    save_raw("w.npy")
    recorded = record("np.fromfile('w.npy')")
    hashed, file_digest = [], reads.file_digest
    monkeypatch.setattr(reads, "file_digest", lambda path: hashed.append(path) or file_digest(path))
    assert (changed(recorded), hashed) == (None, [])
    (folder / "w.npy").touch()
    assert (changed(recorded), hashed) == (None, [str(folder / "w.npy")])


def test_a_local_module_is_followed_and_its_stale_bytecode_ignored(folder):
    write(folder / "parts" / "__init__.py", "")
    sizes = write(folder / "parts" / "sizes.py", "WIDTH = 1")
    py_compile.compile(sizes, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    recorded = record("from parts.sizes import WIDTH as value", expected=1)
    assert changed(recorded) is None
    edit_in_disguise(sizes, b"WIDTH = 2")
    assert changed(recorded) == f"{sizes} changed"
    record("from parts.sizes import WIDTH as value", expected=2)


@pytest.mark.parametrize(
    ("body", "created"),
    [
        ("os.path.exists('extra.py')", "extra.py"),
        ("subprocess.run(['test', '-e', 'extra.py'])", "extra.py"),
        ("try: open('extra.py')\nexcept OSError: pass", "extra.py"),
        ("try: import extra\nexcept ImportError: pass", "extra.py"),
        ("try: import extra\nexcept ImportError: pass", "extra/__init__.py"),
        ("try: import extra\nexcept ImportError: pass", "extra.abi3.so"),
        ("try: import extra\nexcept ImportError: pass", "extra/layers.py"),
        ("import this", "this.py"),
        ("glob.glob('shards/*.npy')", "shards/1.npy"),
        ("os.makedirs('shards', exist_ok=True)\nos.listdir('shards')", "shards/1.npy"),
        ("os.mkdir('new')\nos.listdir('new')", "new/1.npy"),
        ("list(pathlib.Path('shards').iterdir())", "shards/1.npy"),
    ],
)
def test_a_file_that_would_now_be_found_is_a_change(folder, body, created):
    (folder / "shards").mkdir()
    recorded = record(body)
    write(folder / "notes.txt", "")
    write(folder / "json/notes.txt", "")  # No import would take this folder for the module.
    assert changed(recorded) is None
    write(folder / created, "")
    assert str(folder / created.split("/")[0]) in changed(recorded)


def test_an_empty_marker_may_be_touched_but_not_removed(folder):
    marker = write(folder / "done", "")
    recorded = record("value = os.path.exists('done')", expected=1)
    marker.touch()
    assert changed(recorded) is None
    marker.unlink()
    assert changed(recorded) == f"{marker} was removed"


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch])
def test_a_model_that_takes_the_latest_run_is_imported_again_when_another_is(folder, make):
    (folder / "runs").mkdir()
    for number in (1, 2):
        make(folder / f"runs/{number}")
        os.utime(f"runs/{number}", (number, number))
    recorded = record("value = int(max(glob.glob('runs/*'), key=os.path.getmtime)[-1])", expected=2)
    os.utime("runs/2", (3, 3))
    assert changed(recorded) is None
    os.utime("runs/1", (4, 4))
    assert changed(recorded) == f"what {folder}/runs holds has another order by time"


def test_the_text_of_a_link_that_leads_nowhere_is_followed(folder):
    (folder / "version").symlink_to("1")
    recorded = record("value = int(os.readlink('version'))", expected=1)
    assert changed(recorded) is None
    (folder / "version").unlink()
    (folder / "version").symlink_to("2")
    assert changed(recorded) == f"{folder}/version changed"


def test_a_link_that_leads_elsewhere_is_a_change(folder):
    for name in "12":
        write(folder / name / "size", name)
    (folder / "latest").symlink_to("1")
    recorded = record("value = int((pathlib.Path('latest').resolve() / 'size').read_text())", expected=1)
    assert changed(recorded) is None
    (folder / "latest").unlink()
    (folder / "latest").symlink_to("2")
    assert changed(recorded) == f"{folder / 'latest'} leads to another folder"


def test_what_the_import_writes_for_itself_is_no_input(folder):
    recorded = record("""
        os.makedirs('out', exist_ok=True)
        print('built', file=open('out/log', 'a'))
        np.save('out/w.npy', 5)
        value = np.load('out/w.npy')
        with tempfile.TemporaryDirectory() as scratch:
            safetensors.numpy.save_file({'w': np.ones(1)}, f'{scratch}/w')
            safetensors.numpy.load_file(f'{scratch}/w')
        """, expected=5)  # fmt: skip
    write(folder / "out" / "log", "cleared")
    np.save(folder / "out" / "w.npy", 6)
    assert changed(recorded) is None


@pytest.mark.parametrize(
    "save", ["np.save('w.npy', 5)", "torch.save(5, 'w.npy')", "safetensors.numpy.save_file({}, 'w.npy')"]
)
def test_a_file_made_only_when_missing_is_an_input_from_then_on(folder, save):
    recorded = record(f"if not os.path.exists('w.npy'): {save}")
    assert changed(recorded) is None
    np.save("w.npy", 6)
    assert changed(recorded) == f"{folder / 'w.npy'} changed"


@pytest.mark.parametrize(
    "edit", ["open('size', 'w').write('2')", "np.ctypeslib.ctypes.CDLL(None).system(b'printf 2 > size')"]
)
def test_a_file_edited_after_the_import_read_it_is_a_change(folder, edit):
    write(folder / "size", "1")
    recorded = record(f"value = int(open('size').read())\n{edit}", expected=1)
    assert changed(recorded) == f"{folder / 'size'} changed"


def test_a_variable_is_followed_and_its_value_is_not_stored(monkeypatch):
    monkeypatch.setenv("NET_KEY", "open sesame")
    recorded, again = (record("os.environ['NET_KEY']\nvalue = int(os.getenv('NET_WIDTH', 3))", 3) for _ in range(2))
    assert [variable.name for variable in recorded.variables if variable.by_model] == ["NET_KEY", "NET_WIDTH"]
    unsalted = (hashlib.sha256(text).hexdigest().encode() for text in (b"open sesame", b"NET_KEY=open sesame"))
    assert not any(text in codec.encode(recorded) for text in (b"sesame", *unsalted))
    digests = [{v.digest for v in each.variables} - {None} for each in (recorded, again)]
    assert digests[0].isdisjoint(digests[1])
    monkeypatch.setenv("NET_UNREAD", "1")
    assert changed(recorded) is None
    monkeypatch.setenv("NET_WIDTH", "")
    assert changed(recorded) == "the environment variable NET_WIDTH changed"


def test_a_guess_at_a_password_costs_a_round_of_scrypt():
    for name in ("DB_PASS", "DATABASE_URL", "https_proxy", "HF_TOKEN"):
        digest = reads.value_digest(name, "1234")
        slow = hashlib.scrypt(digest.encode(), salt=b"salt", n=1 << 14, r=8, p=1, dklen=32)
        assert reads.salted(name, digest, "salt") == slow.hex()


@pytest.mark.parametrize(
    "body", ["datetime.date.today()", "datetime.datetime.now(datetime.UTC)", "time.strftime('%F')"]
)
def test_a_model_that_asks_for_the_date_is_never_reused(folder, body):
    assert changed(record(body)) == f"it asks for the date or the time of day, at {folder}/net.py:6"


def test_a_model_may_log_measure_durations_and_format_a_date():
    body = """
        logging.getLogger('net').warning('began at %s', time.perf_counter())
        value = int(datetime.date(2000, 1, 2).strftime('%d')) + time.gmtime(0).tm_mday
        """
    assert changed(record(body, expected=3)) is None


def test_files_in_shared_memory_are_followed_like_any_others():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        recorded = record(f"value = sum(len(open(name).read()) for name in glob.glob('{file.name}*'))")
    # Other programs come and go in this folder, so the record is looked at in place of a later run.
    assert {"/dev/shm", file.name} <= {entry.path for entry in recorded.entries if entry.digest}


def test_a_variable_that_native_code_reads_is_followed_and_keeps_its_value(monkeypatch):
    monkeypatch.setenv("NET_WIDTH_", "9")
    monkeypatch.setenv("NET_WIDTH", "4")
    body = """
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        os.putenv('NET_OWN', '20')
        value = int(getenv(b'NET_WIDTH')) + int(getenv(b'NET_OWN')) + int(getenv(b'NET_WID') or 300)
        """
    recorded = record(body, expected=324)
    monkeypatch.setenv("NET_WIDTH_", "8")
    assert changed(recorded) is None
    monkeypatch.setenv("NET_WIDTH", "5")
    assert changed(recorded) == "the environment variable NET_WIDTH changed"


@pytest.mark.parametrize("body", ["subprocess.run(['true'])", "os.environ.copy()", "open('/proc/self/environ')"])
def test_every_variable_counts_once_all_were_read_or_passed_to_a_program(monkeypatch, body):
    monkeypatch.setenv("NET_OLD", "1")
    recorded = record(body)
    monkeypatch.setenv("OLDPWD", "/elsewhere")
    assert changed(recorded) is None
    monkeypatch.setenv("NET_NEW", "1")
    assert "NET_NEW was set" in changed(recorded)
    monkeypatch.setenv("NET_OLD", "2")
    assert "NET_OLD changed" in changed(recorded)


def test_what_a_fork_asks_python_for_is_followed(folder, monkeypatch):
    recorded = record("""
        def load(_):
            import importlib.util
            return int(os.getenv('NET_WIDTH', 3)) + bool(importlib.util.find_spec('extra'))
        (value,) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=load)
        """, expected=3)  # fmt: skip
    write(folder / "unrelated.py", "")
    assert changed(recorded) is None
    write(folder / "extra.py", "")
    assert changed(recorded) == f"{folder}/extra.py was created"
    monkeypatch.setenv("NET_WIDTH", "4")
    assert changed(recorded) == "the environment variable NET_WIDTH changed"


def test_a_program_that_the_import_runs_is_an_input(folder):
    script = write(folder / "width", "#!/bin/sh\necho 3")
    script.chmod(0o755)
    recorded = record("value = int(subprocess.check_output('./width'))", expected=3)
    assert os.path.realpath("/bin/sh") in {entry.path for entry in recorded.entries if entry.digest}
    edit_in_disguise(script, b"#!/bin/sh\necho 4")
    assert changed(recorded) == f"{script} changed"


@pytest.mark.parametrize(
    ("family", "kind", "call", "expected"),
    [
        (socket.AF_INET, socket.SOCK_STREAM, "connect({})", "uses the network"),
        (socket.AF_INET, socket.SOCK_DGRAM, "sendto(b'?', {})", "uses the network"),
        (socket.AF_INET, socket.SOCK_DGRAM, "sendmsg([b'?'], [], 0, {})", "uses the network"),
        (socket.AF_UNIX, socket.SOCK_STREAM, "connect({})", "talks to another program"),
    ],
)
def test_an_import_that_asks_a_server_is_never_reused(family, kind, call, expected):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else "server")
        if kind == socket.SOCK_STREAM:
            server.listen()
        body = f"socket.socket({family:d}, {kind:d}).{call.format(repr(server.getsockname()))}"
        assert expected in changed(record(body))


def test_signals_reach_a_traced_import_and_fail_none_of_its_calls():
    body = """
        caught = []
        signal.signal(signal.SIGTRAP, lambda *_: caught.append('trap'))
        signal.signal(signal.SIGALRM, lambda *_: caught.append('alarm'))
        signal.raise_signal(signal.SIGTRAP)
        signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
        while len(caught) < 50:
            assert os.path.exists('net.py')
        signal.setitimer(signal.ITIMER_REAL, 0)
        value = caught.count('trap')
        """
    assert changed(record(body, expected=1)) is None


def refuse_ptrace():
    """As a container's seccomp profile may."""
    number = {"x86_64": 101, "aarch64": 117}[os.uname().machine]
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0


def test_an_import_that_cannot_be_traced_works_and_is_never_reused():
    recorded = record("value = 7", expected=7, before=refuse_ptrace)
    assert "could not be traced (ptrace: Operation not permitted)" in changed(recorded)


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_numbers_of_system_calls_are_those_of_the_kernels_headers(machine, header):
    if not (path := Path("/usr/include", header)).exists():
        pytest.skip(f"{path} is not installed")
    defined = {name: int(number) for name, number in re.findall(r"#define __NR\d*_(\w+)\s+(\d+)", path.read_text())}
    defined.setdefault("newfstatat", defined.get("fstatat"))
    ours = {name: number for number, name in ABIS[machine].calls.items()} | {"seccomp": ABIS[machine].seccomp}
    assert ours == {name: defined[name] for name in ours}


def test_installed_packages_are_followed_by_version_and_by_build(folder, monkeypatch):
    site = folder / "site-packages"
    write(site / "blocks" / "__init__.py", "")
    loose = write(site / "loose.py", "")
    manifest = write(site / "my_blocks-1.0.dist-info" / "RECORD", "blocks/__init__.py,sha256=a,0")
    unused = write(site / "unused-1.0.dist-info" / "RECORD", "unused.py,sha256=a,0")
    monkeypatch.syspath_prepend(site)
    recorded = record("import blocks, loose")
    unused.parent.rename(site / "unused-2.0.dist-info")
    assert changed(recorded) is None
    write(loose, "pass")
    assert changed(recorded) == f"{loose} changed"
    write(manifest, "blocks/__init__.py,sha256=b,0")
    assert changed(recorded) == "the package my_blocks was installed again, with other files"
    manifest.parent.rename(site / "my_blocks-1.1.dist-info")
    assert changed(recorded) == "the package my_blocks changed from 1.0 to 1.1"


def install(site, **files):
    """As pip does, with the manifest last."""
    lines = []
    for name, text in files.items():
        path = write(site / "blocks" / ".".join(name.rsplit("_", 1)), text)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        lines.append(f"blocks/{path.name},sha256={digest},{len(text)}")
    write(site / "blocks-1.0.dist-info" / "RECORD", "\n".join(lines))


PACKAGE = {"__init___py": "import os\nWIDTH = 1 + int(os.getenv('BLOCKS_MORE', 0))", "table_txt": "1"}


@pytest.mark.parametrize("name", ["__init__.py", "table.txt", "new.cfg"])
def test_an_edit_inside_an_installed_package_is_a_change(folder, monkeypatch, name):
    install(site := folder / "site-packages", **PACKAGE)
    monkeypatch.syspath_prepend(site)
    recorded = record("from blocks import WIDTH as value", expected=1)
    assert changed(recorded) is None
    path = site / "blocks" / name
    edit_in_disguise(path, path.read_bytes().replace(b"1", b"2")) if path.exists() else write(path, "")
    assert changed(recorded) == "the package blocks was edited"


def test_another_copy_of_a_package_is_as_good_if_it_has_the_same_files(folder, monkeypatch):
    install(site := folder / "site-packages", **PACKAGE)
    monkeypatch.syspath_prepend(site)
    recorded = record("from blocks import WIDTH as value\ntry: import extra\nexcept ImportError: pass", expected=1)
    shutil.rmtree(site)
    install(site, **PACKAGE)
    elsewhere = reads.Setup.for_another_machine()
    write(site / "blocks/table.txt", "2")
    os.utime(site / "blocks/table.txt", (time.time() + 1,) * 2)
    edited = reads.Setup.for_another_machine()
    shutil.rmtree(site)
    assert changed(recorded, [pickle.loads(pickle.dumps(elsewhere))]) is None
    assert changed(recorded, [pickle.loads(pickle.dumps(edited))]) == "the package blocks was edited"
    install(site, **PACKAGE)
    monkeypatch.setenv("BLOCKS_MORE", "1")
    assert changed(recorded) == "the environment variable BLOCKS_MORE changed"
    write(site / "elsewhere.pth", "/elsewhere")
    assert changed(recorded) == "an editable install or a .pth file changed"
    write(site / "extra.py", "")
    assert changed(recorded) == "the module extra was installed"


def test_a_module_from_the_search_path_is_followed_there(folder, monkeypatch):
    for name in ("first/blocks.py", "second/blocks.py", "new/blocks/__init__.py", "other/unrelated.py"):
        write(folder / name, "")
    monkeypatch.syspath_prepend(folder / "second")
    monkeypatch.syspath_prepend(folder / "first")
    monkeypatch.setenv("PYTHONPATH", "first:second")
    recorded = record("import blocks")
    for path, expected in {
        "other:first:second": None,
        "second": f"{folder / 'first'} is no longer searched for modules",
        "new:first:second": f"{folder / 'new'} is now searched for modules",
        "second:first": "the folders of modules are searched in another order",
    }.items():
        monkeypatch.setenv("PYTHONPATH", path)
        assert changed(recorded) == expected
