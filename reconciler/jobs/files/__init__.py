"""Reads the folder of job files, and keeps the last good version of each."""
