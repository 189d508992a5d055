"""What the PyTorch and Paddle front ends share. Nothing here imports a framework."""
