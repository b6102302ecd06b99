"""What runs where and in which order, and when that has to be decided again."""
