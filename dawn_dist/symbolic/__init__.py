"""Ranges, proofs and solving for sizes."""
