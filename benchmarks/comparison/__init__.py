"""The parts of benchmarks/compare, whose --help is the manual. main.py is the way in."""
