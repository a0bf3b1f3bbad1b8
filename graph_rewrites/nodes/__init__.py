"""What a custom node may be made of, and how it is described and saved."""
