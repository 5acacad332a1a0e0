import sys

from ckpt_widgets.cli import main

if __name__ == "__main__":
    sys.exit(main())
