"""Classification by least distance to known linear manifolds."""
