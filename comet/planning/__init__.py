"""Turns the trace of a forward pass into a plan. Nothing here holds a tensor or an autograd node."""
