"""The processes that train one model together, and the tensors that they share."""
