"""`make bench`."""

from .jobs.run import main

main()
