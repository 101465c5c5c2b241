"""The long-running process: its loop, leader lock and endpoints."""
