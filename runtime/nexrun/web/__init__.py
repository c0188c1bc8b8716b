"""`serve --http`: the dashboard, the JSON API, /healthz and /metrics."""
