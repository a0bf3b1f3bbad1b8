"""The library's Python side: loading it, and answering its questions."""
