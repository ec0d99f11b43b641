"""Groups fused nodes into Region nodes, and inlines those again."""
