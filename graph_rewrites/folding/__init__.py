"""Passes that fold a convolution's or a product's neighbours into its weights or its layout."""
