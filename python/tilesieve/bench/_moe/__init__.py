"""The sparse experts' benchmark."""
