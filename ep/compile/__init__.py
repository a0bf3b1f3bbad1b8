"""From a launch to a cubin, through the caches."""
