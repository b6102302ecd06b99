"""What a step or a method does around the executor: totals, shared state, clipping and modes."""
