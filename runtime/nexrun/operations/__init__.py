"""What operators can see and do. The command line and the web share it."""
