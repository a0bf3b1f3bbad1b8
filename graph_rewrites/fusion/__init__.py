"""Choosing the groups that become custom nodes, and the layouts between them."""
