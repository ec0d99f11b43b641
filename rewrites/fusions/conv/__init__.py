"""Keeps regions of convolutions channels-last, with a conversion only at their edges."""
