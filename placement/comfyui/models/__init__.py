"""One adapter for each kind of model, which is what the Loader gives to other nodes."""
