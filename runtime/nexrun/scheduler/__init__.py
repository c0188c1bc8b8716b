"""Deciding and recording. No code of the app runs here, and nothing that a job does can reach it.

A slot goes one way: claimer (when), admission (whether), executor (how), writer (the record).
"""
