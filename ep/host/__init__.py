"""The library's Python side: its functions, the messages that cross, and the interpreter."""
