"""Remote references, and the counting that keeps their values alive."""
