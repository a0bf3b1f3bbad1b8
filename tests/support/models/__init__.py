"""What the tests of `ort_triton.models` share."""
