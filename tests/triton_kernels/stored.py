from pathlib import Path

from dawn_dist.inspect import artifacts, jobs
from dawn_dist.plan.program import Linked

ROOT = Path(__file__).parents[2]
MODELS = Path(__file__).with_name("models.py")
EXAMPLES = ROOT / "examples" / "triton_models.py"


def line_of(path, words):
    (number,) = (n for n, line in enumerate(path.read_text().splitlines(), 1) if words in line)
    return number


def text(stored, stage, part=None):
    return "".join(each.content.decode() for each in artifacts.read(stored, stage, part=part))


def simulated(store, model, *inputs, run=None):
    """The stored program's results for these inputs."""
    from dawn_dist.runtime.program import Program
    from dawn_dist.stages.verify.grids import GridSimulator

    stored = jobs.find(store, model, None, run)
    linked = stored.part("link", "program", Linked)
    code = {each.kernel: each.content.decode() for each in artifacts.read(stored, "llvm")}
    with Program(linked, store.blobs.get, driver=GridSimulator(code, linked.target.chip)) as program:
        return program(*inputs)
