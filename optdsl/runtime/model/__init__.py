"""The frozen data that the rest of the runtime speaks in: rules, settings, slots and views."""
