# y uses `optimizer`, with any options that are given here in place of its own.
name: same
