"""Plugins for serving engines: a folder for each, and beside them what they share."""
