"""Drivers, GPUs and hosts that stand in for real ones."""
