import sys

from deformkit_onnx._command import main

if __name__ == "__main__":
    sys.exit(main())
