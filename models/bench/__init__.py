"""The three benchmarks, and what their records and reports share."""
