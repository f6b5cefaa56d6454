"""`python -m qtensor`."""

from qtensor.cli import main

raise SystemExit(main())
