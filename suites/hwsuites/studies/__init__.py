"""Studies: Adam's bias correction, Muon's products, and a step on shards."""
