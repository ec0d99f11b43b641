"""Selects each op's kernels, and writes the launch plans that the op library reads."""
