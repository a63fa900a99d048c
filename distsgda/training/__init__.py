"""A run: `api` sets it up (`setup`, `build`), and `trainer` runs Algorithm 1."""
