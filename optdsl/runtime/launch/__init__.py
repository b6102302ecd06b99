"""Launchers: each runs one back end's generated code on a bucket of parameters."""
