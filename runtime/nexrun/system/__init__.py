"""What nexrun needs of the operating system and the interpreter."""
