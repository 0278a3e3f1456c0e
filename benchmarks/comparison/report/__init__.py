"""The parts of colld-report, whose --help is the manual. main.py is the way in."""
