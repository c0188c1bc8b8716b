"""What common libraries need in order to work in a job. Each is set up when the app imports it."""
