"""Norms, softmaxes and GELUs, from any spelling to the one that fusion takes."""
