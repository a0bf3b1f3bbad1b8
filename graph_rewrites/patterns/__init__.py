"""Users' own ops, in place of the standard nodes that they compute."""
