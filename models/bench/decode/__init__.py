"""One step of a language model, with its caches in place."""
