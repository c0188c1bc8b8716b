"""What nexrun needs of the operating system. Nothing here imports gevent."""
