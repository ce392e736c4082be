"""Dawn's own expression IR, its translation from and to Linalg, and builders and passes for MLIR."""
