"""What can be proven about shapes, and about the tensors that only count or rearrange."""
