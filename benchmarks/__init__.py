"""Measurements behind the docs. Run each from the repository's root: python -m benchmarks.speed"""
