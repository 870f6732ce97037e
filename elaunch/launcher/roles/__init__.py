"""Jobs of several roles. Each unit of a role is an ordinary job, under a thin layer for what spans them."""
