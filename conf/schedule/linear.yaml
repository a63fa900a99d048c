# Falls to lr * final in `horizon` rounds, which is `rounds` unless it is set.
name: linear
horizon: null
final: 0.0
