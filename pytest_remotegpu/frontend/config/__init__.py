"""Reads pytest's command line and config, and makes the request for a job of them."""
