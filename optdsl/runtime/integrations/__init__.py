"""Ways of taking a step other than a plain call of `step()`."""
