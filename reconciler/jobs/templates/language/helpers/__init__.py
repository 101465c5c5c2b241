"""The template functions that read nothing from the agents. consul-template calls them helpers."""
