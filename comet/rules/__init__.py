"""What each backward formula needs of the tensors that it reads, as pure data."""
