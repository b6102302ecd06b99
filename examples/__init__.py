"""Examples. Run each as a module, such as `python -m examples.demo`."""
