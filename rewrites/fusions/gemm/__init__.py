"""Rules that make Linear and BatchedMatMul nodes, merge them and pack their weights."""
