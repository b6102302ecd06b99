"""Printers: each turns a lowered program, or its schedule, into the text of one back end."""
