"""Token generation with a decoder and its key-value cache."""
