"""The executor for clusters. Only `executor` and `budgets` can be imported without Ray."""
