"""What `Array` declares and is given here, above the functions that they call."""
