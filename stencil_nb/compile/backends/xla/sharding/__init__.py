"""Split a program's arrays into slabs over several devices, under `jax.shard_map`."""
