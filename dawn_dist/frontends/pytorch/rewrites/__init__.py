"""Rewrites of an exported graph into what the torch dialect can hold."""
