"""What every pass asks of a graph: values, sizes and views."""
