"""Long runs on the host: progress, failures and checkpoints."""
