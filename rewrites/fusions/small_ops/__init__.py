"""Rules for the small standard nodes that would split a region. They run last."""
