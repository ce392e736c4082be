"""A pass made of rewrite patterns that are written in Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch_mlir import ir, rewrite

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import modules
from dawn_dist.plan.frames import Rewrite
from dawn_dist.plan.model import Digest
from dawn_dist.plugins import Pattern

_MOST_KEPT = 200
"""Applications in one pass whose IR is kept. Each prints the whole module twice."""
_MOST_REWRITES = 100_000
"""Patterns that undo each other would go on for ever."""


@dataclass(frozen=True)
class Log:
    put: Callable[[bytes], Digest]
    rewrites: list[Rewrite] = field(default_factory=list)


_logs: list[Log] = []


@contextmanager
def logged(put: Callable[[bytes], Digest]) -> Iterator[list[Rewrite]]:
    """The applications from now on. `put` keeps the IR before and after each."""
    _logs.append(log := Log(put))
    try:
        yield log.rewrites
    finally:
        _logs.pop()


def apply(patterns: Sequence[Pattern], module: ir.Module) -> None:
    """Until none matches. Dead ops are erased, but nothing is folded, so every other change is a pattern's."""
    driver, chosen = _Driver(module, _logs[-1] if _logs else None), rewrite.RewritePatternSet()
    for pattern in patterns:
        chosen.add(pattern.op, partial(driver.fails, pattern))
    config = rewrite.GreedyRewriteConfig()
    config.enable_folding = config.enable_constant_cse = False
    config.use_top_down_traversal = True
    config.region_simplification_level = rewrite.GreedySimplifyRegionLevel.DISABLED
    rewrite.apply_patterns_and_fold_greedily(module, chosen.freeze(), config)
    if driver.error:
        raise driver.error


class _Driver:
    def __init__(self, module: ir.Module, log: Log | None) -> None:
        self._module, self._log, self._count = module, log, 0
        self._before: Digest | None = None
        self.error: BaseException | None = None

    def fails(self, pattern: Pattern, op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
        """An exception cannot pass through MLIR's driver, so it is kept until that has returned."""
        try:
            return self.error is not None or not self._matches(pattern, op, rewriter)
        except BaseException as error:
            self.error = error
            return True

    def _matches(self, pattern: Pattern, op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
        place, self._before = modules.line(op.location) or 0, self._before or self._kept()
        # New ops take the old one's location, which keeps them in its trace.
        with rewriter.ip, op.location:
            matched = pattern.function(op, rewriter)
        if not isinstance(matched, bool):
            raise StageError(f"the pattern {pattern.name} must return True if it rewrote the op, and else False")
        if matched:
            if self._log:
                self._log.rewrites.append(Rewrite(place, pattern.op, pattern.name, self._before, self._kept()))
            self._before, self._count = None, self._count + 1
            if self._count > _MOST_REWRITES:
                raise StageError(f"the pattern {pattern.name} still matches after {_MOST_REWRITES:,} rewrites")
        return matched

    def _kept(self) -> Digest | None:
        if not self._log or self._count >= _MOST_KEPT:
            return None
        return self._log.put(self._module.operation.get_asm(enable_debug_info=True, use_local_scope=True).encode())
