"""Context parallelism, simulated on one device."""
