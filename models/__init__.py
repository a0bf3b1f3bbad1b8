"""The model zoo, and the means to validate and benchmark rewritten models."""
