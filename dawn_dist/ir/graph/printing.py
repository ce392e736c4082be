"""A graph as text, for `dawn passes`. Its names and locations are written as MLIR's are, so the same diff reads it."""

from collections.abc import Collection, Iterable
from dataclasses import fields

from torch_mlir import ir

from dawn_dist.ir.graph.expressions import Apply, Load, Number, Reduce, Score, Tensor
from dawn_dist.ir.graph.tensors import Piece


def text(order: Iterable[Tensor], fused: Collection[Tensor] = ()) -> str:
    """A line for each tensor, after one for each op in its expressions."""
    names: dict[object, str] = {}
    lines: list[str] = []

    def define(item: Tensor | Apply | Reduce, words: str, origins: tuple[int, ...]) -> None:
        places = ", ".join(f'"op":{op}:0' for op in item.origins or origins)
        lines.append(f"{names.setdefault(item, f'%v{len(names)}')} = {words} loc(fused[{places}])")

    def spelt(item: object, origins: tuple[int, ...]) -> str:
        match item:
            case Apply() if item not in names:
                words = filter(None, (item.op, item.predicate, spelt(item.arguments, origins)))
                define(item, f"{' '.join(words)} : {item.element}", origins)
            case Reduce() if item not in names:
                loops = ", ".join(f"{loop} < {extent}" for loop, extent in item.loops.items())
                define(item, f"reduce {item.op} {spelt(item.value, origins)} over {loops} : {item.element}", origins)
            case Load():
                return spelt(item.tensor, origins) + spelt(item.index, origins)
            case Number():
                return str(item.value)
            case Score():
                return "score"
            case Piece():
                return spelt((item.tensor, item.offsets, item.steps), origins)
            case ir.Operation():
                return str(item.name)
            case tuple() | list() | dict():
                members = item.values() if isinstance(item, dict) else item
                return f"[{', '.join(spelt(member, origins) for member in members)}]"
        return names.setdefault(item, f"%v{len(names)}") if isinstance(item, Tensor | Apply | Reduce) else str(item)

    for tensor in order:
        stated = ((field.name, getattr(tensor, field.name)) for field in fields(tensor)[len(fields(Tensor)) :])
        words = [f"{name}={spelt(value, tensor.origins)}" for name, value in stated if value is not None]
        kind = "fused" if tensor in fused else type(tensor).__name__.lower()
        define(tensor, f"{kind} {' '.join(words)} : {tensor.element}{spelt(tensor.shape, ())}", ())
    return "\n".join(lines) + "\n"
