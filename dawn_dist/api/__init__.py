"""`dawn_dist.compile`, and the back end of `torch.compile`."""
