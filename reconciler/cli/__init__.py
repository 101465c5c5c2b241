"""The command line: wiring only, with one file for each command."""
