"""Finds or installs the CUDA toolchain, and compiles kernels with it."""
