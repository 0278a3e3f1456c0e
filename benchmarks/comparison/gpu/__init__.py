"""benchmarks/compare --gpu: colld beside NCCL. race.py is the way in."""
