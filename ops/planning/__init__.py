"""How an op becomes launches: the registry, plans, sizes and the choice of tiles."""
