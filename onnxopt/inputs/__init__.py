"""Generates and loads sample inputs."""
