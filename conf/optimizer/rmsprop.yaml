name: rmsprop
