"""GPU measurements that the suite does not make. The bundle runs each as a module."""
