"""The `fedcontract` command."""
