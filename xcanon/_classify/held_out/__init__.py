"""The population classifier, scored on rows that it was not fitted to."""
