"""Sharded parameters: each rank updates its own shards, and ranks exchange the totals of reductions between rounds.

`shard` describes a shard, `dtensors` reads that from a DTensor, and `state` makes state that is placed to match.
`bucket` hands local tensors to a launcher, and `exchange` packs the totals of a whole step into few collectives.
"""
