"""Models of old opsets, in the terms that the other passes know."""
