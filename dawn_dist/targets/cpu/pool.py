"""Compiles the thread pool, `pool.ll`, for a target."""

from functools import cache
from importlib import resources

from dawn_dist.plan.binaries import Target
from dawn_dist.targets.common import machine

IMPORTS = frozenset(
    {"aligned_alloc", "clock_gettime", "free", "memset", "pthread_create", "pthread_join", "sched_yield", "syscall"}
)
"""What the pool calls in the C library."""

_ARCHITECTURES = {
    "x86_64": """
        @futex_syscall = private constant i64 202
        define internal void @relax() nounwind {
          call void @llvm.x86.sse2.pause()
          ret void
        }
    """,
    # `yield` does nothing on most AArch64 cores, while an instruction barrier does pause them.
    "aarch64": """
        @futex_syscall = private constant i64 98
        define internal void @relax() nounwind {
          call void @llvm.aarch64.isb(i32 15)
          ret void
        }
    """,
}


@cache
def compile_pool(target: Target) -> bytes:
    """An object file that exports `dawn_open`, `dawn_run` and `dawn_close`."""
    pool = resources.files(__package__).joinpath("pool.ll").read_text()
    source = pool + _ARCHITECTURES[target.triple.partition("-")[0]] + machine.stamp(target)
    with machine.parsed(source, target) as module:
        machine.optimise(module, target)
        return bytes(machine.target_machine(target).emit_object(module))
