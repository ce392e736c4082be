"""Runs `dawn` and the servers that it talks to on loopback, in a network namespace where the machine allows one."""

import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

from dawn_dist.scheduler.process import child

FOREIGN = "cpu:aarch64" if platform.machine() == "x86_64" else "cpu:x86-64-v3"

_QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def read_until(driver, wanted):
    """Returns when a run has logged an event with these fields."""
    for line in driver.stderr:
        if wanted.items() <= json.loads(line).items():
            return
    raise AssertionError(f"the run ended without {wanted}")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def namespace():
    """Yields the words that put a command in a new network namespace, or none where that is not allowed."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        yield []
        return
    command = ["unshare", "-n", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as holder:
        yield ["nsenter", "-t", str(holder.pid), "-n"] if holder.stdout.readline() else []


class Sandbox:
    def __init__(self, prefix, folder):
        self.prefix, self.folder, self.mark = prefix, folder, uuid.uuid4().hex
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_", "DAWN_"))
        }
        self.environment = inherited | _QUIET | {"SANDBOX_MARK": self.mark}

    def start(self, *command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        # A shell makes its background jobs ignore Ctrl-C, and their children inherit that.
        options["preexec_fn"] = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen([*self.prefix, *map(str, command)], cwd=self.folder, env=self.environment, **options)

    def start_dawn(self, *arguments, **options):
        return self.start(sys.executable, "-P", "-m", "dawn_dist", *arguments, **options)

    def finish(self, process):
        try:
            stdout, stderr = process.communicate(timeout=600)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def python(self, script, *arguments):
        return self.finish(self.start(sys.executable, "-c", script, *arguments))

    def dawn(self, *arguments):
        return self.finish(self.start_dawn(*arguments))

    def json(self, *arguments, status=0):
        """Also holds `dawn` to its promise that a pipe gets nothing but JSON lines from a run."""
        done = self.dawn(*arguments, "--json")
        assert done.returncode == status, done.stdout + done.stderr
        if arguments[0] in ("compile", "resume"):
            self.events = [json.loads(line) for line in done.stderr.splitlines()]
        return json.loads(done.stdout)

    def processes(self, running=""):
        """Those that descend from a command of this sandbox, whoever their parent is now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SANDBOX_MARK") == self.mark and running in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def stage_processes(self):
        return self.processes(running=child.__name__)
