"""FlashMask's front ends, one module for each framework."""
