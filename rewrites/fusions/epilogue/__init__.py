"""Moves elementwise ops into the epilogue of a fused node."""
