"""The model zoo, and the means to validate and benchmark rewritten models.

Each folder imports only those above it:

zoo       well-known models by name
workers   a process for each piece of work
validate  whether a rewritten model gives the original's answers
bench     the benchmarks and their reports
profile   each node's time beside its floor
"""
