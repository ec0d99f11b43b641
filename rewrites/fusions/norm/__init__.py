"""Rules that make and extend Norm nodes."""
