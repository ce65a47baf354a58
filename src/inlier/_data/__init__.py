"""Input validation, data frame access, weighted samples, scaling, categorical encoding and timestamps."""
