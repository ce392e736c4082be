"""Times `dawn_dist.load` for each model of a zoo in fresh processes, and gives its peak memory beside its weights.

python benchmarks/loading.py [ZOO] [--rounds N]
"""

import harness

from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.runtime import archive, host

_LOAD = """
import sys, time
begun = time.perf_counter()
import dawn_dist
program = dawn_dist.load(sys.argv[1])
seconds = time.perf_counter() - begun

from dawn_dist.runtime import archive
from dawn_dist.runtime.reference import read_tensors
with archive.opened(sys.argv[1]) as file:
    program(*read_tensors(file.reference().examples[0].inputs, file.read))
print(seconds, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def main() -> None:
    parser = harness.parser_for(__doc__, rounds=5)
    parser.add_argument("zoo", nargs="?", default=str(harness.HERE.parent / "examples/zoo.toml"))
    options = harness.parse(parser)
    harness.dawn("compile", options.zoo, "--require=verified", "--target=cpu", f"--store={options.store}")
    print("| Model | Import and load, s | Weights, MB | Peak over a call, MB |\n|---|--:|--:|--:|")
    for model in read_models([options.zoo]):
        program = harness.exported(model.name, options)
        with archive.opened(program) as file:
            weights = sum(spec.nbytes for spec in file.linked().plan.signature.weights)
        rounds = [harness.python("-c", _LOAD, program).split() for _ in range(options.rounds)]
        seconds, peak = [float(each) for each, _ in rounds], max(int(kib) for _, kib in rounds) * 1024
        print(f"| {model.name} | {harness.cell(seconds)} | {weights / 1e6:.0f} | {peak / 1e6:.0f} |")
    print(f"\n{host.describe()}.")


if __name__ == "__main__":
    main()
