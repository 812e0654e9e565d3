"""Sees what a forward pass saves, and writes it down as a trace."""
