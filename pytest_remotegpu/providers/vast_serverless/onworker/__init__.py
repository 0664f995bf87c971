"""What runs on an endpoint's workers. The template stores it, so it may be an older version."""
