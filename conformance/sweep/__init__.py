"""PyTorch's OpInfo in every type, called on inputs other than the example. Many cases share one compilation."""
