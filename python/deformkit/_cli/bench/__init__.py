"""`python -m deformkit bench`.

case, conv, conv_peers, catalogue   what can be timed
targets, variants                   what is asked of it, and which runs show that
runner, worker, memory, measure     how it is timed and weighed
results, machine, report, cli       what comes out
"""
