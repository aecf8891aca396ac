"""Runs a few work-groups of a launch in step, with a NumPy lane for each work-item.

A scalar is an array over the lanes, or a NumPy scalar if all agree. A vector has its
components on a first axis, and a struct its bytes. None is a value that is not known,
such as one read from a buffer that was not given. It costs nothing to compute with.
"""
