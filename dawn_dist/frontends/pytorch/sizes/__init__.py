"""An exported graph's dynamic sizes, and the constraints on them."""
