"""The reference app's click commands."""
