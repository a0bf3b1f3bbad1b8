"""Replaying a session's runs as CUDA graphs."""
