"""The output of `optdsl build` for the bundled specs. Import the classes from `optdsl.optim`."""
