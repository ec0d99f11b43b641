"""`python -m onnxopt`."""

from onnxopt.cli.app import main

main()
