"""Values and decisions. Nothing here uses gevent or reads the time.

An instant is a whole number of milliseconds since the Unix epoch; a duration is in seconds.
"""
