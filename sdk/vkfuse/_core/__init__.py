"""What `Array` rests on: its views and writes, its way to the daemon and back, and when it is evaluated."""
