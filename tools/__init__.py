"""What the Makefile's targets do. Needs only the standard library, since it sets everything else up."""
