import sys

from agent_otel.cli import main

sys.exit(main())
