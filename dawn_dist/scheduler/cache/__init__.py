"""What a stage's key covers, and whether an import still holds."""
