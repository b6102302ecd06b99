"""Printers for generated Python: the class, the host's scalars, and the back ends made of torch operations."""
