"""What takes a tensor's place in a handle, and gives it back in backward."""
