"""Drop-in modules for the packages that Tilesieve replaces."""

from tilesieve.compat._install import install

__all__ = ["install"]
