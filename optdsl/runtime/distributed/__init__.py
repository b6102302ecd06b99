"""What involves other ranks: reading DTensors, completing reductions, and moving tensors to their owners."""
