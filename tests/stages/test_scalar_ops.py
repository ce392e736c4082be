"""Every op of the arith and math dialects, on every type that it takes, against numpy."""

import math

import numpy as np
import pytest
import torch

from dawn_dist.ir.graph import elements
from tests.compiling import HERE, VENDORS
from tests.linalg import compiled, element, type_of

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
INTEGERS = ["int8", "int16", "int32", "int64"]


def on_each(kinds):
    """The vendors take turns."""
    cases = [(kind, HERE, options) for kind in kinds for options in ({}, {"path": "general"})]
    cases += [(kind, VENDORS[n % 2], {}) for n, kind in enumerate(kinds)]
    return pytest.mark.parametrize(("kind", "chip", "options"), cases, ids=str)


def stacked(lines, x, y, scalar):
    """One kernel, in which row n of the result is what line n makes of `%x` and `%y`. numpy has no bfloat16."""
    result = np.empty((len(lines), x.size), x.dtype)
    stored, whole, steps = element(x), type_of(result), []
    enter, leave = ("truncf", "extf") if scalar != stored else ("bitcast", "bitcast")
    for n, line in enumerate(lines):
        steps.append(f"""
          {line.replace("%r", f"%r{n}").replace("%t", f"%t{n}")}
          %n{n} = arith.constant {n} : index
          %is{n} = arith.cmpi eq, %row, %n{n} : index
          %s{n + 1} = arith.select %is{n}, %r{n}, %s{n} : {scalar}""")
    body = f"""
      %empty = tensor.empty() : {whole}
      %all = linalg.generic {{
          indexing_maps = [affine_map<(n, i) -> (i)>, affine_map<(n, i) -> (i)>, affine_map<(n, i) -> (n, i)>],
          iterator_types = ["parallel", "parallel"]
      }} ins(%a, %b : {type_of(x)}, {type_of(y)}) outs(%empty : {whole}) {{
      ^bb0(%x_: {stored}, %y_: {stored}, %old: {stored}):
        %x = arith.{enter} %x_ : {stored} to {scalar}
        %y = arith.{enter} %y_ : {stored} to {scalar}
        %s0 = arith.{enter} %old : {stored} to {scalar}
        %row = linalg.index 0 : index
        {"".join(steps)}
        %new = arith.{leave} %s{len(lines)} : {scalar} to {stored}
        linalg.yield %new : {stored}
      }} -> {whole}
      return %all : {whole}
    """
    return body, [x, y], [result]


def holds(cases, x, y, scalar, chip, options, rtol=0.0):
    lines = [line.replace("T", scalar) for line in cases]
    (rows,) = compiled(*stacked(lines, x, y, scalar), chip, **options)(x, y)
    for line, got, answer in zip(lines, rows, cases.values(), strict=True):
        wanted = np.asarray(answer).astype(x.dtype)
        if rtol:
            tiny = float(np.finfo(x.dtype).smallest_subnormal)
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, tiny, err_msg=line)
        else:
            np.testing.assert_array_equal(got, wanted, line)


def floats(values, kind):
    rounded = torch.tensor(values, dtype=FLOATS[kind])
    return (rounded.float() if kind == "bf16" else rounded).numpy()


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


@on_each(FLOATS)
@np.errstate(all="ignore")
def test_floats(kind, chip, options):
    given = pairs(floats([0.0, 0.3, -0.5, 1.0, -2.0, 2.5, 7.0, math.inf, math.nan], kind))
    x, y = (array.astype(float) for array in given)
    unary = {name: getattr(np, name) for name in ("ceil", "floor", "trunc", "sqrt", "cbrt", "exp", "exp2", "expm1")}
    unary |= {name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")}
    for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
        unary |= {name: getattr(np, name), f"a{name}": getattr(np, f"arc{name}")}
    unary |= {"absf": np.abs, "roundeven": np.rint, "round": lambda x: np.trunc(x + np.copysign(0.5, x))}
    unary |= {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)}
    binary = {"math.atan2": np.arctan2, "math.powf": np.power, "math.copysign": np.copysign, "arith.remf": np.fmod}
    binary |= {"arith.maximumf": np.maximum, "arith.minimumf": np.minimum, "arith.divf": np.divide}
    binary |= {"arith.maxnumf": np.fmax, "arith.minnumf": np.fmin}
    tests = {
        "isnan": np.isnan(x),
        "isinf": np.isinf(x),
        "isfinite": np.isfinite(x),
        "isnormal": np.isfinite(x) & (x != 0),
    }
    cases = {f"%r = math.{name} %x : T": function(x) for name, function in unary.items()}
    cases |= {f"%r = {name} %x, %y : T": function(x, y) for name, function in binary.items()}
    cases |= {f"%t = math.{name} %x : T %r = arith.uitofp %t : i1 to T": answer for name, answer in tests.items()}
    cases |= {
        "%r = math.fma %x, %y, %x : T": x * y + x,
        "%t = arith.constant -1.0 : T %t_ = arith.negf %t : T %r = math.clampf %x to [%t, %t_] : T": np.clip(x, -1, 1),
        "%t = arith.constant -3 : i32 %r = math.fpowi %x, %t : T, i32": x**-3,
    }
    if options:
        cases["%t, %r = math.sincos %x : T"] = np.cos(x)
    holds(cases, *given, kind, chip, options, rtol=8 * torch.finfo(FLOATS[kind]).eps)


@on_each(INTEGERS)
@np.errstate(all="ignore")
def test_integers(kind, chip, options):
    bits, ends = np.iinfo(kind).bits, [np.iinfo(kind).min + 1, np.iinfo(kind).max]
    x, y = pairs(np.array([1, -1, 2, -3, 7, 100, *ends], kind))
    u, v, places = *(array.view(f"u{bits // 8}") for array in (x, y)), y & 7
    whole = [(int(a), int(b)) for a, b in zip(x, y, strict=True)]
    powers = [pow(a, abs(b), 1 << bits) if b > 0 or abs(a) == 1 else 0 for a, b in whole]
    binary = {"addi": x + y, "subi": x - y, "muli": x * y, "andi": x & y, "ori": x | y, "xori": x ^ y}
    binary |= {"divsi": (x - np.fmod(x, y)) // y, "remsi": np.fmod(x, y), "floordivsi": x // y, "ceildivsi": -(-x // y)}
    binary |= {"divui": u // v, "remui": u % v, "ceildivui": (u - 1) // v + 1}
    binary |= {
        "maxsi": np.maximum(x, y),
        "minsi": np.minimum(x, y),
        "maxui": np.maximum(u, v),
        "minui": np.minimum(u, v),
    }
    shifts = {"shli": x << places, "shrsi": x >> places, "shrui": u >> places.astype(u.dtype)}
    cases = {f"%r = arith.{name} %x, %y : T": answer for name, answer in binary.items()}
    for name, answer in shifts.items():
        cases[f"%t = arith.constant 7 : T %t_ = arith.andi %y, %t : T %r = arith.{name} %x, %t_ : T"] = answer
    cases |= {
        "%r = math.absi %x : T": abs(x),
        "%r = math.ctpop %x : T": [int(n).bit_count() for n in u],
        "%r = math.ctlz %x : T": [bits - int(n).bit_length() for n in u],
        "%r = math.cttz %x : T": [(a & -a).bit_length() - 1 for a, _ in whole],
        "%r = math.ipowi %x, %y : T": np.array(powers, u.dtype),
    }
    if options:
        cases["%t, %r = arith.mulsi_extended %x, %y : T"] = [a * b >> bits for a, b in whole]
    holds(cases, x, y, element(x), chip, options)


@on_each(FLOATS)
def test_conversions(kind, chip, options):
    x = floats([0.0, 1.0, 2.75, 100.5, 127.0], kind)
    wide, cases = x.astype(float), {}
    for other in map(np.dtype, INTEGERS):
        for sign in "su":
            name = element(np.empty(0, other))
            cases[f"%t = arith.fpto{sign}i %x : T to {name} %r = arith.{sign}itofp %t : {name} to T"] = np.trunc(wide)
    for name in sorted(FLOATS.keys() - {kind}):
        gap = elements.bits(name) - elements.bits(kind)
        there, back = ("convertf",) * 2 if gap == 0 else ("extf", "truncf") if gap > 0 else ("truncf", "extf")
        cases[f"%t = arith.{there} %x : T to {name} %r = arith.{back} %t : {name} to T"] = wide
    holds(cases, x, x, kind, chip, options, rtol=1e-30)
