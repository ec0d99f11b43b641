"""Sessions, devices, IOBinding, and running a model or a part of one."""
