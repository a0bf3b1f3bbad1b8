"""Where the library calls into Python, and how Python answers."""
