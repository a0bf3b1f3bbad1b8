"""A process for each piece of work, and a quiet machine for the one that measures."""
