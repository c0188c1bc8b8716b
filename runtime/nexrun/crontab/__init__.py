"""Reading crontab files as shell tasks."""
