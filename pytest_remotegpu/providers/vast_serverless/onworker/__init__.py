"""What runs on an endpoint's workers. It is stored in the template, so it outlives our versions."""
