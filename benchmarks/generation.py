"""Times greedy generation with SmolLM2 in Dawn and in `transformers`, and prints a Markdown table.

    python benchmarks/generation.py [--tokens N] [--threads N] [--rounds N]

Each turn has a fresh process. It fails unless every turn gives the same tokens.
"""

import json
import statistics
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

from harness import HERE, cell, dawn, exported, parse, parser_for, python, take_turns

from dawn_dist.runtime import host

MODEL = "smollm2-decoder"
CACHES = 60
"""Keys and values of 30 layers."""


def main() -> None:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--tokens", type=int, default=32)
    options = parse(parser)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    dawn("compile", write_zoo(options.cache), "--target=cpu", "--require=verified", f"--store={options.store}")
    answers = []

    def turn(*program: Path) -> float:
        answers.append(json.loads(python(HERE / "time_generation.py", str(options.tokens), *program)))
        if answers[-1]["tokens"] != answers[0]["tokens"]:
            sys.exit(f"the engines disagree: {answers[0]['tokens']} and {answers[-1]['tokens']}")
        return float(answers[-1]["ms"])

    times = take_turns(MODEL, {"dawn": partial(turn, exported(MODEL, options)), "transformers": turn}, options.rounds)
    ours, theirs = times.values()
    print(
        "| Prompt | New tokens | Dawn, ms | `transformers`, ms | Ratio |",
        "|--:|--:|--:|--:|--:|",
        f"| {answers[0]['prompt']} | {options.tokens} | {cell(ours)} | {cell(theirs)} "
        f"| {statistics.median(ours) / statistics.median(theirs):.2f} |\n",
        f"The tokens are the same. Each figure is the median of {options.rounds} rounds, with the fastest and slowest, "
        f"against transformers {version('transformers')} on PyTorch {version('torch')}. {host.describe()}.",
        sep="\n",
    )


def write_zoo(folder: Path) -> Path:
    """Unlike a live module, a source's import stays in the store."""
    lines = [
        f"[models.{MODEL}]",
        f"source = {json.dumps(f'{HERE.resolve().parent}/examples/generate.py:build')}",
        'dynamic.input_ids = ["batch", "new"]',
        *(f'dynamic.cache_{number} = ["batch", "_", "past"]' for number in range(CACHES)),
    ]
    (zoo := folder / "generation.toml").write_text("\n".join(lines))
    return zoo


if __name__ == "__main__":
    main()
