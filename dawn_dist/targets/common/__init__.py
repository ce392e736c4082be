"""What the CPU and GPU targets share: the kernel builder, the general path and the lowering to LLVM."""
