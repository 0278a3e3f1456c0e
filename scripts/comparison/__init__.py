"""The parts of scripts/compare, whose --help is the manual. main.py is the way in."""
