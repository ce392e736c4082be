"""Traces a call to StableHLO that takes the arrays which the function closes over as its first arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core, source_info_util

from dawn_dist.frontends.jax import calls
from dawn_dist.runtime.tensors import Array


def to_stablehlo(call: calls.FunctionCall, inputs: Sequence[Any]) -> tuple[str, list[Array], list[Any]]:
    """The text, the weights and the outputs' shapes. An input is an array, or a shape and a type."""
    traced = jax.make_jaxpr(call.__call__)(*inputs)
    traced = jax.make_jaxpr(partial(_replay, traced))(*inputs)

    def model(weights: list[Any], *arrays: Any) -> Any:
        return jax.core.eval_jaxpr(traced.jaxpr, list(map(calls.like, traced.consts, weights)), *arrays)

    weights = calls.on_host([calls.plain(constant) for constant in traced.consts])
    lowered = jax.jit(model, keep_unused=True).trace(weights, *inputs).lower(lowering_platforms=("cpu",))
    # In the generic form, ops of a dialect that Dawn lacks can still be parsed.
    module: Any = lowered.compiler_ir()
    text = module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True)
    return text, weights, [output.shape for output in traced.out_avals]


def _replay(closed: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Opens each inner `jit` that would keep arrays of its own as constants."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, operands, origin = equation.primitive, list(map(read, equation.invars)), equation.source_info
        scopes = source_info_util.current_name_stack() + origin.name_stack
        with source_info_util.user_context(origin.traceback, name_stack=scopes), equation.ctx.manager:
            if primitive.name == "jit" and _closes_over(equation.params["jaxpr"]):
                results = _replay(equation.params["jaxpr"], *operands)
            else:
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
                results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _closes_over(closed: core.ClosedJaxpr) -> bool:
    inner = (equation.params["jaxpr"] for equation in closed.jaxpr.eqns if equation.primitive.name == "jit")
    return bool(closed.consts) or any(map(_closes_over, inner))
