"""The models behind the kept store and programs, and what each computes."""

import numpy as np

WEIGHT = np.linspace(-1, 1, 8 * 16, dtype=np.float32).reshape(8, 16)
BIAS = np.linspace(0.5, -0.5, 16, dtype=np.float32)

_HEADER = '<ir_version: 9, opset_import: ["": 20, "own": 1]>\n'
NET = f"""{_HEADER}net (float[3, 8] x) => (float[3, 16] y)
<float[8, 16] weight = {{{str(WEIGHT.ravel().tolist())[1:-1]}}}, float[16] bias = {{{str(BIAS.tolist())[1:-1]}}}>
{{
    [product] p = MatMul(x, weight)
    [shift] s = Add(p, bias)
    [clip] y = Relu(s)
}}"""
CACHE = f"""{_HEADER}cache (float[2, past, 4] old, float[2, 1, 4] token) => (float[2, 1, 4] total, float[2, all, 4] new)
<int64[1] axes = {{1}}>
{{
    new = Concat<axis = 1>(old, token)
    total = ReduceSum(new, axes)
}}"""
PRODUCT = f"{_HEADER}product (float[8, 128] x, float[128, 8] y) => (float[8, 8] z) {{ z = MatMul(x, y) }}"
BROKEN = f"{_HEADER}broken (float[4] x) => (float[4] y) {{ y = own.Unheard(x) }}"


def net(x):
    return np.maximum(x @ WEIGHT + BIAS, 0)


def cache(old, token):
    new = np.concatenate([old, token], 1)
    return new.sum(1, keepdims=True), new
