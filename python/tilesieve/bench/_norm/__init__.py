"""The norms' benchmark."""
