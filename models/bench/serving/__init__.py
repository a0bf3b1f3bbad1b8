"""`ort-triton bench-serving`: start-up, changing shapes, bundles, memory and rewriting."""
