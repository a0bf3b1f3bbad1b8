"""Timing each planner's candidates."""
