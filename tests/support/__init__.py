"""What the tests share, fixtures apart."""
