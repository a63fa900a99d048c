name: adam
