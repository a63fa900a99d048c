"""Process groups, and the communicators that apply W. The only user of `torch.distributed`."""
