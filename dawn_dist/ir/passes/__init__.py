"""Named steps that rewrite an MLIR module, and the passes that several stages share."""
