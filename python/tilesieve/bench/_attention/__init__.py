"""The masked attention benchmark."""
