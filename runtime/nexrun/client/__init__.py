"""Storing entries from any process. It imports neither gevent nor the app."""
