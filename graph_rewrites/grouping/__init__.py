"""Deciding which standard nodes become one custom node. Start at `partition`.

A planner can run any program, at worst with one more launch, so most rules here are about speed.
Two keep the graph valid. Only a group's results are read outside it, apart from free steps, which
each reader repeats. And all its inputs come before its first result, so it can stand there.
"""
