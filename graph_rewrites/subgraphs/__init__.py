"""Make each subgraph of If, Loop and Scan a model of its own, and join them again."""
