"""One engine's turn in generation.py: prints its tokens and its median milliseconds, as JSON.

    python benchmarks/time_generation.py TOKENS [PROGRAM.dawn]

Without a program the engine is `transformers`.
"""

import json
import runpy
import sys
from itertools import islice
from pathlib import Path

import torch
import transformers
from time_engine import median_ms

import dawn_dist
from dawn_dist.runtime import host

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/generate.py"))
PROMPT = "Explain in a few sentences why the sky is blue."


def main(count: str, path: str | None = None) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(host.threads())
    prompt = EXAMPLE["encode"](transformers.AutoTokenizer.from_pretrained(EXAMPLE["MODEL"]), PROMPT)
    engine = dawn_dist.load(path) if path else EXAMPLE["load_model"]()

    def generate() -> list[int]:
        if not path:
            # Without a mask, it would take the token that ends each turn of the chat for padding.
            ids, settings = torch.tensor(prompt), {"do_sample": False, "eos_token_id": None}
            whole = engine.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=int(count), **settings)
            return whole[0, prompt.shape[1] :].tolist()
        # A real prompt seldom has the length of the one before, so no size may be remembered from the last time.
        engine._call_for.cache_clear()
        return [int(token) for (token,) in islice(EXAMPLE["greedy"](engine, prompt), int(count))]

    print(json.dumps({"prompt": prompt.shape[1], "tokens": generate(), "ms": median_ms(generate, 0)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
