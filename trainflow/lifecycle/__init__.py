"""What becomes of a checkpoint: what is known of it, what it still needs, what is due next, and how that is shown."""
