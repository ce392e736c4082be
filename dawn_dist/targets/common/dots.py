"""The table of dot instructions. Partition reads a row's packing, and the schedules its types, shape and layouts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from dawn_dist.targets.common.features import Feature

Layout: TypeAlias = Callable[[Any], Sequence[tuple[Any, Any]]]
"""From a lane's number to its places in a fragment. It works on plain integers and on a kernel's values alike."""


@dataclass(frozen=True)
class Packing:
    """How a contraction's right operand lies in memory: in panels, each of which goes through all of K."""

    panel: int
    """Columns in each. With 1, a column's terms are adjacent."""


@dataclass(frozen=True)
class Dot:
    """An instruction that adds an M×K matrix times a K×N one to M×N accumulators."""

    name: str
    feature: Feature
    operand: str
    accumulator: str
    m: int
    n: int
    k: int
    packing: Packing


@dataclass(frozen=True)
class VectorDot(Dot):
    """On a CPU. The right operand and the accumulators are vectors along N."""

    is_fused: bool = True
    """Otherwise the product needs a register of its own."""
    by_lane: bool = False
    """The left operand is a lane of a register that it keeps, and is not broadcast as it is loaded."""


@dataclass(frozen=True)
class Fragment:
    """The square of accumulators that a warp updates in one step, and what each lane has of it.

    Both operands lie in shared memory, with a row for each of the square's rows or columns, and K along that.
    """

    size: int
    depth: int
    """Steps of K."""
    left: Layout
    right: Layout
    """Each row and K at which a lane reads 16 bytes of an operand."""
    accumulators: Layout
    """The row and column of each of a lane's accumulators."""
    vectors: tuple[int | None, ...]
    """The width of each value that holds those."""
    padding: int
    """Elements after each row of accumulators in shared memory, with which a warp's stores meet in no bank."""


@dataclass(frozen=True)
class MmaAtom(Dot):
    """On a GPU. With an M of 1, each lane multiplies by itself, and no matrix unit takes part."""

    fragment: Fragment


@dataclass(frozen=True)
class WarpgroupAtom(MmaAtom):
    """Several warps multiply together and asynchronously, straight from shared memory. N is the most it takes."""

    alignment: int = 1024
    """Of a tile, whose swizzle follows its address."""


def _by_lanes(warp: int, depth: int) -> Fragment:
    """A lane has one or two of 8×8 accumulators."""
    across = warp // 8

    def right(lane: Any) -> list[tuple[Any, int]]:
        return [(lane % across + first, 0) for first in range(0, 8, across)]

    def accumulators(lane: Any) -> list[tuple[Any, Any]]:
        return [(lane // across, column) for column, _ in right(lane)]

    return Fragment(8, depth, lambda lane: [(lane // across, 0)], right, accumulators, (None,) * (64 // warp), 4)


def _down_rows(lane: Any) -> list[tuple[Any, Any]]:
    return [(lane % 16, lane // 16 * 8)]


def _tensor_core_right(lane: Any) -> list[tuple[Any, Any]]:
    """`ldmatrix` gives the top two 8×8 quarters first, which are the first instruction's."""
    return [(lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8)]


def _tensor_core_accumulators(lane: Any) -> list[tuple[Any, Any]]:
    row, column = lane // 4, lane % 4 * 2
    return [(row + down, column + (half + next_)) for half in (0, 8) for down in (0, 8) for next_ in (0, 1)]


def _matrix_core_accumulators(lane: Any) -> list[tuple[Any, Any]]:
    return [(lane // 16 * 4 + down, lane % 16) for down in range(4)]


_TENSOR_CORE = Fragment(16, 16, _down_rows, _tensor_core_right, _tensor_core_accumulators, (4, 4), 8)
"""Two `mma.sync` side by side. A warp's share of a `wgmma` is a row of these."""
_MATRIX_CORE = Fragment(16, 32, _down_rows, _down_rows, _matrix_core_accumulators, (4,), 4)
"""Two `mfma` in a row. The first takes K = 0–3, 8–11 and so on of both operands, as a sum may go in any order."""
_PANELS = Packing(16)
"""A cache line of floats, and a whole number of vectors on every CPU."""
_K_MAJOR = Packing(1)

# fmt: off
DOTS = (
    #             name             feature           operand accumulator M    N   K  packing
    VectorDot(    "vfmadd",        Feature.AVX512,   "f32",  "f32",      1,  16,  1, _PANELS),
    VectorDot(    "vfmadd",        Feature.AVX512,   "f64",  "f64",      1,   8,  1, _PANELS),
    VectorDot(    "vfmadd",        Feature.FMA,      "f32",  "f32",      1,   8,  1, _PANELS),
    VectorDot(    "vfmadd",        Feature.FMA,      "f64",  "f64",      1,   4,  1, _PANELS),
    VectorDot(    "mulps, addps",  Feature.SSE4,     "f32",  "f32",      1,   4,  1, _PANELS, is_fused=False),
    VectorDot(    "mulpd, addpd",  Feature.SSE4,     "f64",  "f64",      1,   2,  1, _PANELS, is_fused=False),
    VectorDot(    "fmla",          Feature.NEON,     "f32",  "f32",      1,   4,  1, _PANELS, by_lane=True),
    VectorDot(    "fmla",          Feature.NEON,     "f64",  "f64",      1,   2,  1, _PANELS, by_lane=True),
    WarpgroupAtom("wgmma",         Feature.WGMMA,    "f16",  "f32",     64, 256, 16, _K_MAJOR, _TENSOR_CORE),
    WarpgroupAtom("wgmma",         Feature.WGMMA,    "bf16", "f32",     64, 256, 16, _K_MAJOR, _TENSOR_CORE),
    MmaAtom(      "mma.sync",      Feature.MMA_SYNC, "f16",  "f32",     16,   8, 16, _K_MAJOR, _TENSOR_CORE),
    MmaAtom(      "mma.sync",      Feature.MMA_SYNC, "bf16", "f32",     16,   8, 16, _K_MAJOR, _TENSOR_CORE),
    MmaAtom(      "mfma",          Feature.MFMA,     "f16",  "f32",     16,  16, 16, _K_MAJOR, _MATRIX_CORE),
    MmaAtom(      "mfma",          Feature.MFMA,     "bf16", "f32",     16,  16, 16, _K_MAJOR, _MATRIX_CORE),
    # These are exact in float32 and float64, which NVIDIA's matrix units are not.
    MmaAtom(      "multiply-adds", Feature.WARP32,   "f32",  "f32",      1,   1,  1, _K_MAJOR, _by_lanes(32, 4)),
    MmaAtom(      "multiply-adds", Feature.WARP32,   "f64",  "f64",      1,   1,  1, _K_MAJOR, _by_lanes(32, 2)),
    MmaAtom(      "multiply-adds", Feature.WAVE64,   "f32",  "f32",      1,   1,  1, _K_MAJOR, _by_lanes(64, 4)),
    MmaAtom(      "multiply-adds", Feature.WAVE64,   "f64",  "f64",      1,   1,  1, _K_MAJOR, _by_lanes(64, 2)),
)
"""The best of each kind comes first."""
# fmt: on

D = TypeVar("D", bound=Dot)


def usable(kind: type[D], features: Collection[str], elements: Sequence[str]) -> list[D]:
    """The rows of one kind that a chip has for operands of these types, by the order of the types."""
    return [
        d for element in elements for d in DOTS if type(d) is kind and d.feature in features and d.operand == element
    ]
