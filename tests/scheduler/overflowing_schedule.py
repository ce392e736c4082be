"""A `schedule` that promises LLVM that no sum overflows, which only its optimiser makes use of."""

import re

from dawn_dist.stages import schedule


def run(request, blobs):
    text = blobs.get(schedule.run(request, blobs)["ir"]).decode()
    return {"ir": blobs.put(re.sub(r"(arith\.addi %\S+, %\S+) :", r"\1 overflow<nsw> :", text).encode())}
