"""Rules that make LSTM nodes."""
