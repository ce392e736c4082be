"""What an import read, and whether it is still the same."""
