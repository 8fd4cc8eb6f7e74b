"""The HTTP service: an ingress and the three stages as Ray Serve deployments."""
