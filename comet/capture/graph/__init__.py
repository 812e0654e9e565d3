"""Reads from autograd's graph what a pack hook is not told, and puts hooks on its nodes."""
