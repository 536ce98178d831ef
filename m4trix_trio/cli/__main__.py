"""`python -m m4trix_trio.cli` is the `m4trix` command."""

from .main import main

main()
