"""Moves bytes off the device during the forward pass, and brings them back ahead of backward."""
