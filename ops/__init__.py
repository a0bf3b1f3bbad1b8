"""The op registry, planners and Triton kernels. Each folder imports only those above it:

spec      what an op is, with no Triton
planning  the registry, plans, sizes and the choice of tiles
tile      what kernels share
kernels   the built-in ops, a folder for each family
"""
