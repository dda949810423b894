import sys

from float8.cli import main

sys.exit(main())
