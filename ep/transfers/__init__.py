"""`run()` on NumPy arrays, as fast as the bus allows. The copying is in native/transfers/."""
