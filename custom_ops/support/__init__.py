"""Errors, the cache, the tuning database and the library loader."""
