"""The five benchmarks. Each is a list of the steps of `steps.py`, and fills `results.py`'s record.

models    whole models
ops       single ops
serving   start-up, changing shapes, bundles and memory
programs  the calls of real programs
decode    a step of a language model
"""
