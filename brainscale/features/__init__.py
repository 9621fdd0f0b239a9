"""Windows, graphs, components and connectivity: arrays in, arrays out."""
