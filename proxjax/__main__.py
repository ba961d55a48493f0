"""`python -m proxjax`."""

from proxjax.experiments.cli import main

raise SystemExit(main())
