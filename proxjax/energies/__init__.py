"""Energies: functions (particles, weights, key) -> (value, potential ψ, gradient g = ∇ψ)."""
