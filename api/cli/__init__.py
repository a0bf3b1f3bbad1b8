"""The `ort-triton` command."""
