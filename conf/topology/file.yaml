name: file
path: null  # an edge list, a matrix, GML, GraphML, Pajek or Matrix Market
format: null  # edges or adjacency, for a table that could be either
