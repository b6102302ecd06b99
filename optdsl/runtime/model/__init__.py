"""The data that the rest of the runtime works on: rules, options, settings and views."""
