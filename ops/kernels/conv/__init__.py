"""Convolutions, their transposes and their gradients."""
