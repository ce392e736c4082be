"""The simulator's own LLVM IR: threads, memory and each instruction. `@sim.NAME` is the model of `@llvm.NAME`."""
