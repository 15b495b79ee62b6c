"""VAE passes: the ways to make one, from whole to tiled, and the ladder that goes down them."""
