"""Facts about runs. The logic and SQL are written once, for SQLite and PostgreSQL alike."""
