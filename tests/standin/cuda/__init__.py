"""The part of the stand-in that needs torch. A GPU's tensor is a CPU tensor whose storage bears a tag.

A call passes `tensors` (which device is meant), then `operators` (what it does there), then waits in
one of the `streams` or becomes a node of one of the `graphs`.
"""
