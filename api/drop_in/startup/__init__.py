"""Not for importing: `install` puts this folder on `PYTHONPATH`."""
