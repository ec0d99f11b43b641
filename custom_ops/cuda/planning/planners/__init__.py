"""One planner module for each op, and what they share. `registry.py` has their protocols."""
