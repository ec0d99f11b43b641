"""One file for each command.

Commands import what they need when they run, so that `--help` stays quick.
"""
