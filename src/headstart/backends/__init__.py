"""Each backend compiles the decoder into a step function."""
