"""The functions on arrays, by family. `namespace` has them under their public names."""
