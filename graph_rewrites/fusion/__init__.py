"""Writing each group as a custom node, and choosing the layouts between them."""
