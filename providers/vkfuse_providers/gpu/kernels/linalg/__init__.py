"""Factorisations and solves. Each copies its matrices into one array of scratch, and works on them there in place."""
