"""What kernels share: addressing, epilogues, tensor cores, TMA, copies and reductions."""
