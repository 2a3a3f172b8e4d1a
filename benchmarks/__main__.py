import sys

from benchmarks.fitting.command import main

sys.exit(main())
