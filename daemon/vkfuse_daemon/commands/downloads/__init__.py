"""Installing programs from conda-forge, without root or conda."""
