"""The scheduler's process: `nexrun serve`, or the child of a program that embeds the app."""
