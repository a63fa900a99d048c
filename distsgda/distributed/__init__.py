"""Apply W, and move tensors between ranks. The only importer of `torch.distributed`."""
