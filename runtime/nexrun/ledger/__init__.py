"""All SQL, written once for SQLite and PostgreSQL. Nothing here waits in gevent or calls back."""
