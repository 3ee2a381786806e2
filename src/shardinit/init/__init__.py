"""The initialisers of `torch.nn.init`, for any layout."""
