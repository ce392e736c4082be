"""The `schedule` stage, with a fault of another kind planted for each of three tiles."""

from dawn_dist.errors import StageError
from dawn_dist.stages import schedule


def run(request, blobs):
    rows = request.options.get("tile", "").partition("x")[0]
    if rows == "3":
        raise StageError("planted fault")
    text = blobs.get(schedule.run(request, blobs)["ir"]).decode()
    if rows == "5":
        text = text.replace("arith.addf", "arith.subf")
    elif rows == "6":
        text = text.replace(" return ", ' "llvm.intr.trap"() : () -> ()\n return ')
    return {"ir": blobs.put(text.encode())}
