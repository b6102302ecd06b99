"""Each back end runs generated code on the tensors that it is handed. None imports another."""
