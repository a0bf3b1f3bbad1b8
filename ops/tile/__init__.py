"""What kernels share: addressing, the epilogue, tensor cores and TMA boxes."""
