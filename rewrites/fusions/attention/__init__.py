"""Rules that make Attention nodes."""
