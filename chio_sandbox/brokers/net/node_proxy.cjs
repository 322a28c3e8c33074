// Preloaded into every Node process of a worker that has network access.
