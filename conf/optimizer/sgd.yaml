name: sgd
