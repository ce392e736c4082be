"""Reads the constants among the operands of the torch dialect's ops."""

from typing import Any

from torch_mlir import ir


def producer(value: ir.Value) -> str:
    return "" if isinstance(value.owner, ir.Block) else str(value.owner.operation.name)


def is_constant(value: ir.Value) -> bool:
    return producer(value).startswith("torch.constant.")


def constant(value: ir.Value) -> Any:
    return value.owner.attributes["value"].value if "value" in value.owner.attributes else None
