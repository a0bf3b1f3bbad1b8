"""Whether a rewritten model still gives the original's answers."""
