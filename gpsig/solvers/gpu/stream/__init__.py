"""The streaming mapping: a team of threads holds a band of one path of x, and paths of y flow through it in turn.

Each thread owns a few consecutive points of x, and the row of cells above each. It runs one point of y behind the
thread above it, which passes it the edge between them, so the pipeline fills once for many pairs. A team that is too
small for the whole of x takes its bands one after another, so that no length leaves many threads idle.
"""
