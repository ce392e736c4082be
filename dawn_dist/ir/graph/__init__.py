"""Dawn's own IR: a graph of tensors, each with an expression for one element."""
