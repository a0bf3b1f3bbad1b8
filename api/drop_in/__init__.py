"""Our sessions in place of those that a program makes itself.

Each step is imported only when it is needed: `installing` as Python starts, `patches` with ONNX
Runtime, and `takeover` with the first session that asks for CUDA.

startup  on the path of each new Python, to which it passes the installation on
"""
