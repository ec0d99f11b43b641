"""Lowers the precision of the fused nodes of a rewritten model."""
