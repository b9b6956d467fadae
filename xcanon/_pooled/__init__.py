"""The covariance within classes, which `discriminant` and `PopulationClassifier` share."""
