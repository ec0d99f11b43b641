"""Lowers onnxruntime's own ops, so that they fuse as a plain export does."""
