"""Plans saved for a host with no Python."""
