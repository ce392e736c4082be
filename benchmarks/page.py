"""Times the page of `dawn serve` in headless Chromium on a long IR and on a large run, and prints a Markdown table.

python benchmarks/page.py [--lines N] [--jobs N] [--rounds N]
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace
from playwright.sync_api import Page, sync_playwright

from dawn_dist.artifacts.records import Record
from dawn_dist.artifacts.runs import Run
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect import artifacts, jobs
from dawn_dist.runtime import host
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess

MODEL = """\
import torch

class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range({layers}))

    def forward(self, x):
        for layer in self.layers:
            x = torch.nn.functional.gelu(layer(x)).softmax(-1)
        return x

def build():
    return Deep(), (torch.randn(8, 32),)
"""
WORKERS = 32
NIGHTS = 20
"""The page lists the store's runs, so the large one has as many before it."""

# Resolves with the time from `start` to the first frame that is drawn once `isDone` holds.
TIMER = """
window.drawn = async (start, isDone) => {
  do await new Promise(requestAnimationFrame); while (!isDone());
  await new Promise((resolve) => setTimeout(resolve));
  return performance.now() - start;
};
window.one = (selector) => document.querySelector(selector);
window.loaded = drawn(0, () => one("main")?.ariaBusy === "false");
"""
SCROLL_CODE = """() => {
  const [scroller, first] = [one("#linalg .scroller"), () => one("#linalg .gutter").textContent];
  const [before, start] = [first(), performance.now()];
  scroller.scrollTop = scroller.scrollHeight / 2;
  return drawn(start, () => first() !== before);
}"""
CLICK_CODE = """() => {
  const row = [...document.querySelectorAll("#linalg .rows > div")].find((each) => /arith|math/.test(each.textContent));
  const start = performance.now();
  row.click();
  return drawn(start, () => one("#linalg .lit") && one("#import .lit"));
}"""
SCROLL_ZOO = """() => {
  const start = performance.now();
  one("main").scrollTop = one("main").scrollHeight / 2;
  return drawn(start, () => one("main").scrollTop > 0);
}"""
FILTER = """(text) => {
  const [input, before, start] = [one("input"), one("tbody").textContent, performance.now()];
  input.value = text;
  input.dispatchEvent(new Event("input"));
  return drawn(start, () => one("tbody").textContent !== before);
}"""
CLICK_JOB = """() => {
  const start = performance.now();
  one("tbody a").click();
  return drawn(start, () => one(".rows > div"));
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", type=int, default=50_000, help="the least number of lines of Linalg")
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("this needs Chromium: apt-get install chromium")
    times: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        store = Store.create(str(folder / "store"))
        small = compiled(store, folder, 1, "verify")
        per_layer = length(store, compiled(store, folder, 2, "linalg")) - length(store, small)
        long = compiled(store, folder, -(-options.lines // per_layer), "link")
        for night in range(1 + NIGHTS):
            wide = multiplied(store, small, options.jobs, executes=night == NIGHTS)
        code, zoo = f"{length(store, long):,} lines", f"{options.jobs:,} jobs"
        # Left alone, Chromium looks up hosts of its own.
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with sync_playwright() as tool, tool.chromium.launch(executable_path=chromium, args=arguments) as browser:
            for _ in range(options.rounds):
                with served(store) as url, browser.new_context(viewport={"width": 1440, "height": 900}) as context:
                    context.add_init_script(TIMER)
                    for action, ms in of_zoo(context.new_page(), f"{url}#run={wide}"):
                        times[zoo, action].append(ms)
                    for action, ms in of_code(context.new_page(), f"{url}#view=code&run={long.request.id}&model=deep"):
                        times[code, action].append(ms)
            version = browser.version
    print("| View | Action | Time, ms |\n|---|---|--:|")
    for (view, action), each in times.items():
        print(f"| {view} | {action} | {statistics.median(each):.0f} ({min(each):.0f} to {max(each):.0f}) |")
    print(f"\nChromium {version} on {host.describe_for(small.snapshot.jobs[0].resolved, None)}.")


def of_code(page: Page, url: str) -> Iterator[tuple[str, float]]:
    page.goto(url)
    yield "first paint", page.evaluate("loaded")
    yield "scroll", page.evaluate(SCROLL_CODE)
    yield "click on a line", page.evaluate(CLICK_CODE)
    page.close()


def of_zoo(page: Page, url: str) -> Iterator[tuple[str, float]]:
    page.goto(url)
    yield "first paint", page.evaluate("loaded")
    yield "scroll", page.evaluate(SCROLL_ZOO)
    yield "filter", page.evaluate(FILTER, "net1")
    yield "click on a job", page.evaluate(CLICK_JOB)
    page.goto(url + "&view=timeline")
    page.reload()
    yield "timeline", page.evaluate("loaded")
    page.close()


def compiled(store: Store, folder: Path, layers: int, to: str) -> Run:
    source = folder / str(layers) / "deep.py"
    source.parent.mkdir()
    source.write_text(MODEL.format(layers=layers))
    order = run_options.make([str(source)], targets=["cpu"], to=to)
    run = driver.drive(store, order, run_options.read(order), InProcess())
    if failure := run.snapshot.jobs[0].failure:
        sys.exit(failure.describe())
    return run


def length(store: Store, run: Run) -> int:
    (artifact,) = artifacts.read(jobs.find(store, "deep", run=run.request.id), "linalg")
    return artifact.content.count(b"\n")


def multiplied(store: Store, run: Run, count: int, *, executes: bool) -> str:
    """The id of a new run with the one job of `run` under many names. If it executes, each has records of its own."""
    (model,), (job,), names = run.request.models, run.snapshot.jobs, [f"net{number}" for number in range(count)]
    request = store.runs.start(run.request.order, tuple(replace(model, name=name) for name in names))
    records = {stage: store.pinned(pin, Record) for stage, pin in job.products.pins.items()}
    copies, clocks = [], [request.started] * WORKERS
    for number, name in enumerate(names):
        pins, worker = dict(job.products.pins), number % WORKERS
        for stage, record in records.items() if executes else ():
            pins[stage] = store.pin(replace(record, run=request.id, started=clocks[worker], node=f"node{worker // 8}"))
            clocks[worker] += record.seconds
        copies.append(replace(job, model=name, products=replace(job.products, pins=pins)))
    store.runs.save(request.id, replace(run.snapshot, jobs=tuple(copies)))
    return request.id


@contextmanager
def served(store: Store) -> Iterator[str]:
    command = [sys.executable, "-u", "-m", "dawn_dist", "serve", "--port", "0", "--store", store.files.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield next(word for word in server.stdout.readline().split() if word.startswith("http"))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
