"""Reads a call to inline PTX: its statements, and how its operands become registers."""

import re
from dataclasses import dataclass
from functools import lru_cache

from dawn_dist.simulator import syntax
from dawn_dist.simulator.syntax import Operand, UnmodelledError

_CALL = re.compile(
    r"(?P<type>void|\{[^}]*\}|<[^>]*>|\w+(?: addrspace\(\d+\))?)"
    r' asm (?:\w+ )*"(?P<text>[^"]*)", "(?P<constraints>[^"]*)"\('
)
_STATEMENT = re.compile(
    r"[\s{}]*(?:(?P<label>[\w$]+):(?!:)|(?:@(?P<guard>!?[\w$%]+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*);)"
)
_REGISTER = re.compile(r"\$\d+")


@dataclass(frozen=True)
class Statement:
    opcode: str
    """Empty for a label, whose name is the one operand."""
    operands: tuple[str, ...]
    guard: str | None = None


@dataclass(frozen=True)
class Assembly:
    """The registers `$0`, `$1`... are the outputs, and then the inputs."""

    statements: tuple[Statement, ...]
    result: str
    outputs: tuple[str, ...]
    """Their types."""
    inputs: tuple[str, ...]
    """The register that each argument goes to, which is an output if the two are tied."""

    def mentioned(self) -> set[str]:
        texts = (text for each in self.statements for text in (*each.operands, each.guard or ""))
        return {name for text in texts for name in _REGISTER.findall(text)}


def parse(call: str) -> tuple[Assembly, list[Operand]] | None:
    """With its arguments. None unless this line of LLVM IR calls inline assembly."""
    if " asm " not in call or not (found := _CALL.search(call)):
        return None
    arguments = [syntax.operand(text) for text in syntax.split(call[found.end() :])]
    return _assembly(found["type"], found["text"], found["constraints"]), arguments


def listed(operand: str) -> list[str]:
    """The members of `{a, b}` or `[a, b]`, or else the operand itself."""
    return syntax.split(operand[1:]) if operand[0] in "{[" else [operand]


@lru_cache(maxsize=256)
def _assembly(result: str, escaped: str, constraints: str) -> Assembly:
    letters = [each for each in constraints.split(",") if each and each[0] != "~"]
    if any("*" in each for each in letters):
        raise UnmodelledError("inline assembly with an operand in memory")
    # A tied input's own number is a second name for its output.
    inputs = {f"${n}": f"${each if each.isdecimal() else n}" for n, each in enumerate(letters) if each[0] != "="}
    text = re.sub(r"\\([0-9A-F]{2})", lambda code: chr(int(code[1], 16)), escaped)
    text = _REGISTER.sub(lambda name: inputs.get(name[0], name[0]), re.sub(r"//.*", "", text))
    statements, position = [], 0
    while found := _STATEMENT.match(text, position):
        operands = [found["label"]] if found["label"] else syntax.split(found["operands"])
        statements.append(Statement(found["opcode"] or "", tuple(operands), found["guard"]))
        position = found.end()
    if rest := text[position:].strip("{} \t\n"):
        raise UnmodelledError(f"the inline assembly `{rest}`")
    outputs = syntax.fields(result) if result[0] == "{" else [] if result == "void" else [result]
    return Assembly(tuple(statements), result, tuple(outputs), tuple(inputs.values()))
