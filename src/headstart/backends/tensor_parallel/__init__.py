"""One model over several processes. Rank 0 is the engine's own, and tells the others what to do."""
