name: adult
