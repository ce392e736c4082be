"""The page, in headless Chromium."""

import http.client
import shutil
import threading
from contextlib import closing
from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from dawn_dist.artifacts.records import Failure, Status
from dawn_dist.artifacts.runs import ModelRequest, RunOptions, Snapshot, State
from dawn_dist.inspect.page.server import Server
from dawn_dist.inspect.page.views import VIEWS
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess
from tests.inspect.net import EXP, SQRT
from tests.inspect.test_diff import plant_fault
from tests.lower.test_lower import PLUGIN, SUMS

PANES = ["import", "linalg", "partition", "schedule", "llvm", "codegen"]
HEADS = """\
import torch

class Heads(torch.nn.Module):
    def forward(self, *qkv):
        heads = [x.view(1, 16, 2, 32).transpose(1, 2) for x in qkv]
        return torch.nn.functional.scaled_dot_product_attention(*heads)

def build():
    return Heads(), tuple(torch.randn(1, 16, 64) for _ in range(3))
"""
SINES = """\
func.func @main(%x: tensor<4xf32>, %y: tensor<9xf32>) -> (tensor<4xf32>, tensor<9xf32>) {
  %a = math.sin %x : tensor<4xf32>
  %b = math.sin %y : tensor<9xf32>
  return %a, %b : tensor<4xf32>, tensor<9xf32>
}
"""
TANH = """\
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = math.tanh %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""
FAILING = {"cut.mlir": SINES[:40], "sines.mlir": SINES, "sines_too.mlir": SINES, "wrong.mlir": TANH}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium: apt-get install chromium")
    # Left alone, Chromium looks up hosts of its own.
    options = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=options) as started:
        yield started


@pytest.fixture
def server(store):
    with Server(store, 0) as started:
        threading.Thread(target=started.serve_forever, daemon=True).start()
        yield started
        started.shutdown()


@pytest.fixture
def page(browser, server):
    """Fails the test if a script does, or if anything is asked of another address."""
    with browser.new_context(base_url=server.url, viewport={"width": 1440, "height": 900}) as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", faults.append)
        root = server.url.partition("?")[0]
        opened.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))
        yield opened
    assert faults == []


def test_a_click_lights_up_an_ops_lines_in_every_pane_and_has_an_address(page, tmp_path):
    before = sorted((tmp_path / "store").rglob("*"))
    page.goto("#")
    page.get_by_role("row").filter(has_text="rocm:gfx90a").get_by_role("link", name="net").click()
    page.locator("#import .scroller").evaluate("scroller => scroller.scrollTop = 1e6")
    page.locator("#import .rows > div", has_text="aten.sqrt").click()
    expect(page.locator(".origin")).to_contain_text(SQRT)
    for _ in range(2):
        for pane in PANES:
            expect(page.locator(f"#{pane} .lit").first).to_be_visible()
        expect(page.locator("#codegen .lit", has_text="sqrt").first).to_be_visible()
        expect(page.locator("#partition .lit")).to_contain_text(["math.sqrt"])
        expect(page.locator("#partition .lit", has_text="math.exp")).to_have_count(0)
        page.reload()

    page.locator("#partition .rows > div", has_text="math.exp").click()
    expect(page.locator(".origin")).to_contain_text(EXP)
    expect(page.locator("#import .lit")).to_contain_text(["aten.exp"])
    page.locator("#linalg").get_by_role("link", name="passes").click()
    expect(page.locator("summary", has_text="lower-elementwise")).to_be_visible()
    assert sorted((tmp_path / "store").rglob("*")) == before


def test_kernels_the_timeline_and_a_run_diff(page, dawn, tmp_path):
    page.goto("#view=kernels&model=net&target=cpu")
    expect(page.get_by_role("row").filter(has_text="contraction")).to_contain_text(" ms")
    page.get_by_role("link", name="timeline").click()
    executed = dawn("status --json")["stages"]["executed"]
    expect(page.locator("main h2")).to_contain_text(f"{executed} stages")

    plant_fault(dawn, tmp_path, "llvm", "cpu")
    page.goto("#view=diff")
    page.get_by_role("link", name="llvm (").click()
    expect(page.locator(".minus").first).to_contain_text("3.000000e+00")
    expect(page.locator(".plus").first).to_contain_text("5.000000e+00")


def test_a_line_names_all_its_ops_and_the_one_that_does_the_work_first(page, dawn, store, tmp_path):
    (tmp_path / "heads.py").write_text(HEADS)
    order = run_options.make(["heads.py"], to="codegen")
    driver.drive(store, order, run_options.read(order), InProcess())
    (held,) = (kernel["ops"] for kernel in dawn("kernels heads --json") if kernel["class"] == "attention")
    assert len(held) > 2
    page.goto(f"#view=code&model=heads&op={held[0]}")
    page.locator("#codegen .lit").first.click()
    expect(page.locator(".origin b")).to_have_count(len(held))
    expect(page.locator(".origin b").first).to_contain_text("scaled_dot_product_attention")
    page.locator("#partition").get_by_role("link", name="passes").click()
    expect(page.locator(".minus", has_text="attention").first).to_be_attached()


def test_the_timeline_has_every_stage_that_failed(page, dawn, store, plant, tmp_path):
    plant(schedule="faulty_schedule")
    for name, text in FAILING.items():
        (tmp_path / name).write_text(text)
    np.savez(tmp_path / "wrong.npz", arg0=np.ones(4, np.float32), output0=np.zeros(4, np.float32))
    order = run_options.make(list(FAILING))
    driver.drive(store, order, run_options.read(order), InProcess())
    page.goto("#view=timeline")
    expect(page.locator("main h2")).to_contain_text(f"{dawn('status --json', 1)['stages']['executed']} stages")
    rows = [text.split()[:3] for text in page.locator("tbody tr").all_inner_texts()]
    # The two models of sines share both their kernels.
    assert sorted((model.removesuffix("_too"), stage) for model, _, stage in rows) == [
        ("cut", "import"),
        ("sines", "schedule"),
        ("sines", "schedule"),
        ("wrong", "verify"),
    ]


def test_a_live_run_of_two_thousand_jobs_follows_its_snapshot_and_names_stay_text(page, store):
    names = [*(f"net{number}" for number in range(1999)), "<img src=x onerror=alert(1)>"]
    request = store.runs.start(
        RunOptions(name="<b>bold</b>"), tuple(ModelRequest(name, {}, ("cpu",)) for name in names)
    )
    first = Snapshot.first(request)
    page.goto("#")
    expect(page.locator("main")).to_contain_text("2000 waiting")
    failed = replace(first.jobs[-1], status=Status.FAILED, stage="llvm", failure=Failure("llvm", "<i>no</i>"))
    done = (replace(job, status=Status.VERIFIED, stage="verify") for job in first.jobs[:-1])
    store.runs.save(request.id, replace(first, state=State.FINISHED, jobs=(*done, failed)))
    expect(page.locator("tbody tr").first).to_contain_text(names[-1])
    expect(page.locator("tbody tr")).to_have_count(300)
    expect(page.locator("img, i, header b")).to_have_count(0)
    page.get_by_role("searchbox").fill("net1998")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_only_the_lines_in_sight_of_fifty_thousand_are_in_the_page(page, dawn, tmp_path):
    notes = "".join(f"// note {number}\n" for number in range(50_000))
    (tmp_path / "long.mlir").write_text(dawn("show net linalg --target cpu") + notes)
    dawn("rerun net --target cpu --from linalg --to linalg --ir long.mlir")
    page.goto("#view=code&model=net")
    page.locator("#linalg .scroller").evaluate("scroller => scroller.scrollTop = 1e7")
    expect(page.locator("#linalg .rows > div").last).to_contain_text("note 49999")
    assert page.locator(".rows > div").count() < 200


def test_a_long_list_of_choices_is_filled_when_it_is_used(page):
    page.goto("#")
    page.evaluate("""async () => {
        const { choice } = await import("./parts.js");
        document.body.append(choice("many", Array.from({ length: 1000 }, (_, n) => [n, `item ${n}`]), 700, () => {}));
    }""")
    many = page.get_by_label("many")
    expect(many.locator("option")).to_have_text(["item 700"])
    many.focus()
    expect(many.locator("option")).to_have_count(1000)
    expect(many).to_have_value("700")


def test_it_follows_the_dark_mode_and_explains_a_bad_address(page):
    page.goto("#view=code&model=nett")
    expect(page.get_by_role("alert")).to_contain_text("did you mean 'net'")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")


@pytest.mark.parametrize(
    ("method", "path", "host", "status"),
    [
        ("GET", "/api/runs?token={}", "localhost", 200),
        ("GET", "/api/runs?token={}", "elsewhere.example", 403),
        ("POST", "/api/runs?token={}", "localhost", 501),
        ("GET", "/../server.py?token={}", "localhost", 404),
        ("GET", "/api/text?model=net&token={}", "localhost", 400),
    ],
)
def test_the_server_only_reads_and_only_under_its_own_name(server, method, path, host, status):
    assert request(server, path.format(server.token), method, host)[0] == status


def request(server, path, method="GET", host="localhost"):
    with closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.request(method, path, headers={"Host": host})
        response = connection.getresponse()
        return response.status, f"{response.headers}{response.read().decode()}"


def test_without_its_token_the_server_tells_nothing(server, store):
    with Server(store, 0) as other:
        wrong = ["", "token=", f"token={server.token[:-1]}", f"token={other.token}", "token=%C3%A9%FF"]
    for view, token, host in product(VIEWS, wrong, ("localhost", "elsewhere.example")):
        status, answer = request(server, f"{view}?model=net&target=cpu&{token}", host=host)
        assert (status, server.token in answer) == (403, False)
    assert not any(server.token in request(server, path)[1] for path in ("/", *server.files))


def test_an_address_without_the_token_says_what_to_do(page):
    page.goto("/")
    expect(page.get_by_role("alert")).to_contain_text("the whole address that `dawn serve` printed")


def test_a_lowered_file_has_its_passes_side_by_side_and_each_rewrite_alone(page, dawn, tmp_path):
    (tmp_path / "sums.mlir").write_text(SUMS)
    (tmp_path / "mine.py").write_text(PLUGIN)
    dawn("lower sums.mlir --pipeline mine,convert-arith-to-llvm --plugin mine.py")
    page.goto("#")
    page.get_by_role("link", name="sums", exact=True).click()
    page.locator("#parse .rows > div", has_text="arith.subi").click()
    expect(page.locator("#lower .lit")).to_contain_text(["llvm.xor"])
    page.get_by_label("after").select_option("1")
    expect(page.locator("#lower .lit")).to_contain_text(["arith.xori"])
    page.locator("#lower").get_by_role("link", name="passes").click()
    expect(page.locator(".printed")).to_have_text("at <b> arith.subi")
    page.get_by_role("link", name="1 · subtract_backwards").click()
    expect(page.locator(".step")).to_have_count(1)
    expect(page.locator(".plus")).to_contain_text(["arith.xori"])
