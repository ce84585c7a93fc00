"""Which page of K/V holds what, in memory and on disk. To this layer a page is opaque bytes."""
