"""What a tensor is known to hold: positions, a triangle, a rearrangement or a rounding."""
