"""`tilesieve profile`: one problem, timed on each back end."""
