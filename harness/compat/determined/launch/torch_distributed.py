import sys

from ._ranks import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], with_horovod=False))
