"""The proximal update of the weights. It knows nothing of networks."""
