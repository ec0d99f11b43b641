"""The graph that rules work on, and the rule and pattern mechanisms."""
