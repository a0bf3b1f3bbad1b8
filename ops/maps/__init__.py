"""Index maps: tensors that are never stored, because each element can be read from others."""
