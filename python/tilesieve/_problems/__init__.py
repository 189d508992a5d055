"""One attention problem, as `tilesieve profile` and `tilesieve explain` read it from their flags."""
