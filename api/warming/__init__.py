"""`warm_up`: the plans for ranges of input shapes, ahead of any request."""
