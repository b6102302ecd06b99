"""Opens the checkpoints, pickles and folders that earlier versions of optdsl stored."""
