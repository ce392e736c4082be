"""The op library: tensor expressions, and on them the families of ops that front ends share."""
