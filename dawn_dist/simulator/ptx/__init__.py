"""Inline PTX, as calls to the same models that intrinsics use."""
