"""The op registry, planners and Triton kernels. Each folder imports only those above it:

spec      what an op is: its programs, its traits and its saved form
planning  the registry, plans, sizes, windows and the choice of tiles; still no Triton
maps      index maps, and the lowering of programs; still no Triton
tile      what kernels share, and the two kernels that every family may launch
kernels   the built-in ops, a folder for each family
"""
