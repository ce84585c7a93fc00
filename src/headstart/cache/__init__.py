"""Who holds which page of K/V. Only page numbers live here; a backend has the bytes."""
