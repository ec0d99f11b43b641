"""The public functions that combine the layers below: optimize, explain, unfuse, build, doctor."""
