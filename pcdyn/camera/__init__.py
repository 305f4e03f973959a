"""Training a column on event-camera recordings, and encoding them with it."""
