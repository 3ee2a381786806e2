"""`python -m shardinit`."""

from shardinit.cli import main

if __name__ == "__main__":
    main()
