"""Model files and their external data."""
