"""Plan a launch, perform it, watch it and end it."""
