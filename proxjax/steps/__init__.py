"""The parts of a step, and then one file for each method."""
