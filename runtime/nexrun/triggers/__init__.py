"""Pure time: cron, calendars, zones and durations. Nothing here reads the clock.

An instant is a whole number of milliseconds since the Unix epoch; a duration is in seconds.
"""
