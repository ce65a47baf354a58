"""The components of `AutoClassifier`.

`training` deduplicates the rows and builds the folds, and `features` encodes, scales and imputes the columns.
The base learners (`learners`, `boosting`) score each class by nearest-neighbor distances, kernel logistic
regressions and boosted trees. `model` stacks their held-out scores into probabilities, and `schema` declares
the saved form.
"""
