"""Neurons, and the network f = Σ ρ_i Φ(θ_i, ·) that a cloud of them makes."""
