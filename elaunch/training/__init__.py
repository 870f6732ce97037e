"""Training loops that end bit for bit as if nothing had disturbed them."""
