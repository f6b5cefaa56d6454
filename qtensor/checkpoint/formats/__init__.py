"""One small reader for each outside format. `parts` and `affine` are what they share."""
