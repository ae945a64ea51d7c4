"""`python -m fedcontract`, the same as the `fedcontract` command."""

from fedcontract.cli.main import main

if __name__ == "__main__":
    main()
