"""What `tilesieve selftest` runs. Nothing here is public API."""
