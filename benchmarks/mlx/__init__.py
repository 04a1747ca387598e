"""MLX, the peer to beat."""
