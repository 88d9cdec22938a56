"""Single operations of the kinds that models spend their time in, each beside PyTorch's."""
