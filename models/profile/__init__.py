"""Where a model's time goes, node by node."""
