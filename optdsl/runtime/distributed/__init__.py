"""Shards as views, and the collectives that complete their reductions."""
