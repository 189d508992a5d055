"""What `tilesieve bench` and `tilesieve demo` run. Nothing here is public API.

Timing, result files and the report are shared; each operator family has a package of its own.
"""
