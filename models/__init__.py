"""The model zoo, and the commands that validate and benchmark rewritten models."""
