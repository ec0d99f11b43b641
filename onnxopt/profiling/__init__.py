"""Timing, FLOP counts and hardware peaks."""
