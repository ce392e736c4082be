"""The simulator's fixed sizes. Its LLVM IR takes them from here by name."""

MAX_THREADS = 1024
"""In a block, on either vendor."""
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
