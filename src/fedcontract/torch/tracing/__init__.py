"""Recording the ops that a Python function applies to tensors."""
