"""What knows nothing of models: errors, progress, processes, locks, upstream's private names."""
