"""The maintainers' benchmarks. docs/internals/benchmark.md has their commands.

They build on the layers, the timer and the flags of `python -m deformkit bench`.

layers, contestants, peers, grid_sample   what can be timed
targets, variants, sweep                  what is asked of it, and which runs show that
runner, worker, builds, memory, measure   how it is timed and weighed
portable_path                             what says who is wrong
results, report, write_docs               what comes out
"""
