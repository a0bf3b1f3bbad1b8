"""How an op becomes launches: the registry, plans, sizes, windows and the choice of tiles."""
