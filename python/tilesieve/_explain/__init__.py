"""`tilesieve explain`: what the library plans for a mask, and how much work that skips."""
