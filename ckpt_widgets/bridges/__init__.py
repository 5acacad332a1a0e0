"""Between torch and Paddle. Paddle is imported only where one of its own tensors is needed."""
