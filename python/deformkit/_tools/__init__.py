"""Converting a model, and looking at what its deformable layers do."""
