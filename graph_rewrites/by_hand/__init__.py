"""`add_node`: the custom nodes that a user adds, which no rewrite produces."""
