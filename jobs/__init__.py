"""The reference app's Job classes."""
