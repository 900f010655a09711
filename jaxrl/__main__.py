"""`python -m jaxrl` is the command line."""

from jaxrl.cli.app import main

main()
