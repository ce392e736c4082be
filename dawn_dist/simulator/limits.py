"""The simulator's fixed sizes. Its LLVM IR takes them from here by name."""

MAX_THREADS = 1024
"""In a block, on either vendor."""
MAX_BLOCKS = (1 << 31) - 1
"""Along one axis of a grid."""
MAX_BARRIERS = 1 << 20
"""For one block. A stamp has 20 bits for them."""
MAX_COPIES = 256
"""Asynchronous copies that one thread has not waited for, and likewise operands of `wgmma`."""
MAX_VALUE_BYTES = 1024
"""Of one store or masked access."""
STACK_BYTES = (1 << 20) + 4096 + 320
"""Not a power of two, or the threads' frames would compete for a few sets of the cache."""
STATIC_SHIFT = 24
"""The upper 8 bits of a 32-bit address name one of the kernel's own variables."""
ALLOCATION_SHIFT = 40
"""The bits from here up name an allocation."""
STAMP_PADDING = 16
"""Stamps are read this many at a time."""
MAX_SHARED_BYTES = 227 << 10
"""Of dynamic shared memory. No chip allows a block more."""
MAX_MBARRIERS = 64
"""Addresses that a block uses as mbarriers."""
CLOCK_ENTRIES = 32 + MAX_MBARRIERS
"""One for each warp and each mbarrier."""
DESCRIPTOR_RANGE = 1 << 18
"""The bytes of shared memory that a matrix descriptor can name."""
MAX_RANK = 5
"""Of a tensor map."""
TENSOR_MAP_BYTES = 128
