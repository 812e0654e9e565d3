"""What a forward pass saved, as text, as plain values and as a picture."""
