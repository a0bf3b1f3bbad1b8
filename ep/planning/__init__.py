"""From a node to a plan that fits the GPU."""
