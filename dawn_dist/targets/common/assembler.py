"""Assembles text that the user edited. llvmlite can parse only its own host's assembly, so this is Zig's clang."""

from dawn_dist.plan.binaries import Target
from dawn_dist.targets.common.tools import Tool

CLANG = Tool("clang", "ziglang", "ziglang/zig", extra="asm")


def assemble(assembly: str, target: Target) -> bytes:
    """An object file. An instruction that the target's chip lacks is not refused on x86."""
    options = ["-triple", target.triple, "-target-cpu", target.chip, "-filetype", "obj", "-mrelocation-model", "pic"]
    return CLANG.run(["-cc1as", *options, "input", "-o", "output"], assembly.encode())[0]
