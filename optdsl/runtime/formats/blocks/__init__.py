"""8-bit state: its codes, the tensor that users see, and the format."""
