"""How a call becomes a graph. The fake driver runs a graph's nodes in the most contrary order that its edges allow."""

import os
import random
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dawn_dist.errors import UsageError
from dawn_dist.plan.launches import Space
from dawn_dist.runtime.gpu.dependencies import dependencies
from dawn_dist.runtime.program import Program
from tests.runtime.gpu_programs import linked_for, load
from tests.runtime.programs import ADD, SQUARE, Builder, embed, embedder, embedder_inputs, floats

X = floats(50)


def diamond():
    """Two siblings, and then a launch that overwrites what one of them read."""
    builder = Builder()
    x, first, left, right = builder.input("x", 50), *(builder.buffer(Space.TEMPORARY, 50) for _ in range(3))
    builder.launch(ADD, [x, x], first)
    builder.launch(SQUARE, [first], left)
    builder.launch(ADD, [first, x], right)
    builder.launch(SQUARE, [right], first)
    builder.launch(ADD, [left, first], builder.output("y", 50))
    return builder, (X + X) ** 2 + (X + X + X) ** 2


def edges_of(gpu, program, expected):
    graphs, create = [], gpu.machine.create
    gpu.machine.create = lambda kind, *rest: (kind == "graph" and graphs.append(rest[-1])) or create(kind, *rest)
    assert_array_equal(program(X), expected)
    (graph,) = graphs
    return [sorted(map(list(graph.nodes).index, after)) for _, after in graph.nodes.values()]


@pytest.mark.parametrize("seed", range(20))
def test_launches_are_ordered_where_they_conflict_and_by_no_needless_edge(seed):
    rng = random.Random(seed)
    accesses = [({*rng.sample(range(9), rng.randrange(3))}, {rng.randrange(9)}) for _ in range(30)]
    wanted, given = np.zeros((2, 30, 30), bool)
    for (early, (reads, writes)), (late, (its_reads, its_writes)) in combinations(enumerate(accesses), 2):
        wanted[late, early] = bool(writes & (its_reads | its_writes) or reads & its_writes)
    for late, after in enumerate(dependencies(accesses)):
        given[late, list(after)] = True

    def closure(edges):
        return np.linalg.matrix_power(edges | np.eye(30, dtype=bool), 30) & ~np.eye(30, dtype=bool)

    assert_array_equal(closure(given), closure(wanted))
    assert not (given & (closure(given) @ closure(given))).any()


def test_siblings_are_branches_on_nvidia_and_a_chain_on_amd(gpu):
    builder, expected = diamond()
    with load(gpu, builder) as program:
        edges = edges_of(gpu, program, expected)
    assert edges == {"cuda": [[], [0], [0], [1, 2], [3]], "rocm": [[], [0], [1], [2], [3]]}[gpu.target.kind]
    assert not gpu.machine.calls[gpu.name("StreamBeginCapture")]


@pytest.mark.parametrize("gpu", ["cuda:sm_90"], indirect=True)
@pytest.mark.parametrize("version", [12020, 12030])
def test_kernels_get_their_shared_memory_and_start_early_where_the_driver_can(gpu, version):
    gpu.machine.version = version
    builder, expected = diamond()
    linked = linked_for(builder, gpu.target)
    kernels = {
        name: replace(k, report=replace(k.report, gpu=replace(k.report.gpu, dynamic_shared=99_000, starts_early=True)))
        for name, k in linked.kernels.items()
    }
    with Program(replace(linked, kernels=kernels), builder.blobs.get) as program:
        assert edges_of(gpu, program, expected) == [[], [0], [0], [1, 2], [3]]
    assert list(gpu.machine.shared_limits.values()) == [99_000] * 2
    assert gpu.machine.calls["cuGraphAddDependencies"] == (4 if version == 12030 else 0)


def test_graphs_can_be_turned_off(gpu):
    os.environ["DAWN_GPU_GRAPHS"] = "0"
    with load(gpu, embedder()) as program:
        for n in (5, 300, 5):
            ids, x = embedder_inputs(n)
            with pytest.raises(IndexError):
                program(ids + 10, x)
            assert_array_equal(program(ids, x), embed(ids, x))
        assert min(program.time_launches(ids, x)) > 0
    assert not [name for name in gpu.machine.calls if "Graph" in name]
    os.environ["DAWN_GPU_GRAPHS"] = "off"
    with pytest.raises(UsageError, match="DAWN_GPU_GRAPHS must be 0 or 1"):
        load(gpu, embedder())


def test_a_gpu_program_needs_no_llvmlite(gpu):
    builder, expected = diamond()
    linked = linked_for(builder, gpu.target)
    for name in [name for name in sys.modules if name.startswith(("dawn_dist.runtime", "llvmlite"))]:
        del sys.modules[name]
    sys.modules["llvmlite"] = None
    from dawn_dist.runtime import archive
    from dawn_dist.runtime.check import command  # noqa: F401

    with archive.Program(linked, builder.blobs.get) as program:
        assert_array_equal(program(X), expected)
