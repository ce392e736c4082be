"""The inline PTX of warpgroup MMA, as calls into wgmma.ll."""

import re
from collections.abc import Callable, Sequence

from dawn_dist.simulator import syntax
from dawn_dist.simulator.syntax import UnmodelledError

_DESCRIPTOR_RANGE = 1 << 18
_ASSEMBLY = re.compile(r'(?P<type>\{[^}]*\}) asm sideeffect "(?P<ptx>[^"]*)", "(?P<constraints>[^"]*)"\(')
_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned (\d+);")
_MULTIPLY = re.compile(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k16\.f32\.(?P<element>b?f16)\.(?P=element) "
    r"\{(?P<accumulators>[^}]*)\}, (?:\{(?P<fragment>[^}]*)\}|(?P<left>\$\d+)), (?P<right>\$\d+), 1, 1, 1, "
    r"(?(left)(?P<left_transposed>[01]), )(?P<right_transposed>[01]);"
)


def translate(result: str, call: str, shared: Sequence[int], fresh: Callable[[], str]) -> list[str]:
    """`shared` has the address of each of the kernel's shared arrays."""
    found = _ASSEMBLY.search(call)
    if not found or not (form := _MULTIPLY.fullmatch(found["ptx"]) or _WAIT.fullmatch(found["ptx"])):
        raise UnmodelledError("inline assembly other than wgmma")
    constraints = [each for each in found["constraints"].split(",") if not each.startswith("~")]
    count = constraints.count("=f")
    given = dict(
        zip(range(count, len(constraints)), map(syntax.operand, syntax.split(call[found.end() :])), strict=True)
    )
    tied = {int(constraints[number]): value for number, value in given.items() if constraints[number].isdecimal()}
    if sorted(tied) != list(range(count)):
        raise UnmodelledError("a wgmma whose accumulators are not both read and written")
    stores = [f"store {tied[n]}, ptr getelementptr (float, ptr @sim.value, i64 {n})" for n in range(count)]
    load = f"{result or fresh() + ' = '}load {found['type']}, ptr @sim.value"
    if form.re is _WAIT:
        return [f"call void @sim.nvvm.wgmma.wait_group.sync.aligned(i64 {form[1]})", *stores, load]

    def numbers(part: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", form[part] or "")]

    def operands(part: str) -> str:
        return ", ".join(str(given[number]) for number in numbers(part))

    if numbers("accumulators") != list(range(count)) or int(form["columns"]) != 2 * count:
        raise UnmodelledError("a wgmma whose accumulators are not its first operands")
    if len(shared) != 1:
        raise UnmodelledError("wgmma in a kernel that has not exactly one shared array")
    base, is_bfloat = shared[0] & -_DESCRIPTOR_RANGE, form["element"] == "bf16"
    left = f"i1 0, {operands('left')}, i64 {form['left_transposed']}" if form["left"] else "i1 1, i64 0, i64 0"
    right = f"{operands('right')}, i64 {form['right_transposed']}"
    return [
        f"call void @sim.wgmma.meet({operands('fragment') or ', '.join(['i32 0'] * 4)})",
        *stores,
        f"call void @sim.wgmma.multiply(i64 {base}, {left}, {right}, i64 {2 * count}, i1 {is_bfloat:d})",
        load,
    ]
