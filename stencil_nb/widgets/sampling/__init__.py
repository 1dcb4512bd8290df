"""Sample fields and throughput from a running loop."""
